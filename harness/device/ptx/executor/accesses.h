// Loads, stores, atomics and asynchronous copies. Each address is checked before it is touched.
//
// Reading uninitialised memory is no fault by itself, since padding is often read and then discarded. It is
// one once the value reaches global memory or decides an address.
#pragma once

#include <cstring>

#include "floats.h"
#include "operations.h"
#include "races.h"

namespace ptx::accesses {

constexpr u32 POISON = 0x7FFA7FFA;  // As in backend/poison.h.
constexpr u64 MOST_STORED_AT_CORNERS = 1 << 24;
constexpr i64 WORK_OF_AN_ACCESS = 300;
enum Footprint : u8 { LOADED = 1, STORED = 2, UPDATED = 4 };

// Where one lane's access goes. Without `data` it has strayed.
struct Place {
  Region* region = nullptr;
  u64 offset = 0;
  char* data = nullptr;

  u8* undefined() const { return region->undefined.data() + (data - region->data); }
  bool keeps_flags() const { return region->space == SHARED || region->space == LOCAL; }
};

[[gnu::cold]] inline void report_undefined(const Step& step, Mask lanes) {
  const Party load{step.warp.undefined_load, 0, 0, READS};
  step.launch.report(
      {UNINITIALISED, step.party(__builtin_ctz(lanes)), load, step.warp.undefined_start, 0, 0});
}

// Finds the place of each lane's address, which is one of the instruction's sources.
class Addresses {
 public:
  Addresses(Step& step, int source, Space space, int bytes, i64 offset)
      : step_(step), values_(step.source(source)), offset_(offset), space_(space), bytes_(bytes) {
    const Tag tag = step.source_tag(source);
    is_constant_ = step.operands[step.op->results + source] < 0;
    if (tag.undefined & step.mask) report_undefined(step, tag.undefined & step.mask);
    if (tag.origin > NO_ORIGIN && tag.origin != LOST) latest_ = origin_ = &step.launch.regions[tag.origin];
    step.launch.work += WORK_OF_AN_ACCESS;
  }

  u64 of(int lane) const {
    const u64 address = values_[lane] + offset_;
    return space_ == GLOBAL ? address : u64(space_) << SPACE_SHIFT | u32(address);
  }

  Place place(int lane, Touch touch) { return place_of(of(lane), lane, touch, bytes_); }

  // `bytes` may be fewer than the access is aligned to.
  Place place_of(u64 address, int lane, Touch touch, int bytes) {
    if (!latest_ || address - latest_->start >= latest_->size) latest_ = find(address);
    const u64 offset = latest_ ? address - latest_->start : address;
    if (address & (bytes_ - 1)) report(MISALIGNED, lane, touch, offset);
    if (!latest_ || offset >= latest_->size || offset + bytes > latest_->size) {
      report(touch == READS ? STRAY_READ : STRAY_WRITE, lane, touch, offset);
      return {};
    }
    return {latest_, offset, latest_->data + offset + (latest_->space == LOCAL ? lane * latest_->size : 0)};
  }

  // The usual case, in which every lane's access is aligned and lies in one region, which is returned. Lanes
  // that take no part get the first one's offset. Otherwise it is null, and nothing has been reported.
  Region* all_within(u64* __restrict offsets) {
    const u64 first = of(step_.first_lane());
    Region* region = find(first);
    if (!region || region->space == LOCAL || region->size < u64(bytes_)) return nullptr;
    if (is_constant_ && first - region->start <= region->size - bytes_ && !(first & (bytes_ - 1))) {
      std::fill_n(offsets, LANES, first - region->start);
      return region;
    }
    const u64 start = region->start, last = region->size - bytes_, mask = step_.mask;
    u64 is_odd = start;
    const u64 kept = space_ == GLOBAL ? ~u64(0) : ~u32(0), moved = (u64(space_) << SPACE_SHIFT) - start;
    const u64 *values = values_, added = offset_;
    u64 signs = 0;  // The top bit is set for an offset below 0, or past the last.
    for (int lane = 0; lane < LANES; ++lane) offsets[lane] = ((values[lane] + added) & kept) + moved;
    for_lanes(~mask, [&](int lane) { offsets[lane] = first - start; });
    for (int lane = 0; lane < LANES; ++lane) {
      signs |= offsets[lane] | (last - offsets[lane]);
      is_odd |= offsets[lane];
    }
    return is_odd & (bytes_ - 1) || signs >> 63 ? nullptr : region;
  }

 private:
  Step& step_;
  const u64* values_;
  i64 offset_;
  Space space_;
  int bytes_;
  bool is_constant_;  // Such an address is the same in every lane.
  Region* origin_ = nullptr;
  Region* latest_ = nullptr;

  Region* find(u64 address) {
    switch (address >> SPACE_SHIFT) {
      case SHARED: {
        const u64 number = ((u32(address) + (u64(1) << (SHARED_SHIFT - 1))) >> SHARED_SHIFT) - 1;
        return number < step_.block.shared.size() ? &step_.block.shared[number] : nullptr;
      }
      case LOCAL:
        return &step_.warp.frame->local;
      case PARAMETERS:
        return &step_.launch.parameters;
      default:
        return origin_ ? origin_ : step_.launch.region_at(address);
    }
  }

  [[gnu::cold]] void report(Problem problem, int lane, Touch touch, u64 offset) {
    const u64 start = latest_ ? latest_->start : 0, size = latest_ ? latest_->size : 0;
    step_.launch.report({problem, step_.party(lane, touch), {-1, 0, 0, 0}, start, offset, size});
  }
};

[[gnu::noinline]] inline void count_bytes(const Place& place, int bytes, int itemsize, Touch touch) {
  Region& region = *place.region;
  if (region.space != GLOBAL) return;
  if (region.footprint.empty()) region.footprint.resize(region.size), region.itemsize = itemsize;
  region.atomic_bytes += touch > WRITES ? bytes : 0;
  for (u8 *flags = &region.footprint[place.offset], *end = flags + bytes; flags < end; ++flags) {
    // What the launch has itself stored need not come from memory.
    if (touch != WRITES && !(*flags & STORED)) *flags |= LOADED;
    if (touch != READS) *flags |= touch == WRITES ? STORED : STORED | UPDATED;
  }
}

template <Touch TOUCH>
inline void note(Step& step, int lane, const Place& place, int bytes, int itemsize, bool changes = false) {
  Region& region = *place.region;
  if (TOUCH != READS) region.is_written = true;
  if (changes && region.space != LOCAL) ++step.launch.changes;
  if (races::are_checked(step, region, TOUCH))
    races::note<TOUCH>(step, lane, region, place.offset, bytes, changes);
  if (step.launch.request.counts_bytes) count_bytes(place, bytes, itemsize, TOUCH);
}

// Whether none of these bytes has been written. `at` counts from the place.
template <class T>
inline bool is_undefined(const Place& place, int at) {
  if (place.keeps_flags()) {
    T flags;
    std::memcpy(&flags, place.undefined() + at, sizeof(T));
    return flags == T(~T(0));
  }
  if (!place.region->may_hold_poison) return false;
  // Whole words are compared, since an integer of 16 bits may well have the poison's value.
  const u64 first = (place.offset + at) / 4 * 4, end = first + std::max<u64>(sizeof(T), 4);
  for (u64 word = first; word < end; word += 4) {
    if (word + 4 > place.region->size || std::memcmp(place.region->data + word, &POISON, 4)) return false;
  }
  return true;
}

inline void remember_undefined(Step& step, const Place& place) {
  if (place.region->space == LOCAL) return;  // It was uninitialised before it was put there.
  step.warp.undefined_load = step.pc;
  step.warp.undefined_start = place.region->start;
}

// Does a load in which nothing is amiss, all lanes at once. False if it may not be one.
template <class T>
bool load_plainly(Step& step, Addresses& addresses) {
  const Instruction& op = *step.op;
  u64 offsets[LANES];
  Region* region = addresses.all_within(offsets);
  if (!region || op.flags & VOLATILE || (step.launch.request.counts_bytes && region->space == GLOBAL))
    return false;
  u64 spread = 0, gaps = 0;
  for (u64 lane = 0; lane < LANES; ++lane) {
    spread |= offsets[lane] ^ offsets[0];
    gaps |= offsets[lane] ^ (offsets[0] + lane * sizeof(T));
  }
  const Integer type(op.type);
  Lanes loaded[4];
  bool is_suspect = false;
  auto gather = [&](const char* data, u64* __restrict out) {
    auto at = [&](int lane) { return *reinterpret_cast<const T*>(data + offsets[lane]); };
    if (!spread) return void(std::fill_n(out, LANES, at(0)));
    if (!gaps) return void(std::copy_n(reinterpret_cast<const T*>(data + offsets[0]), LANES, out));
    for (int lane = 0; lane < LANES; ++lane) out[lane] = at(lane);
  };
  auto holds = [](const u64* values, u64 bits) {
    u64 found = 0;
    for (int lane = 0; lane < LANES; ++lane) found |= values[lane] == bits;
    return found;
  };
  for (int index = 0; index < op.results; ++index) {
    u64* out = loaded[index].of;
    if (region->space == SHARED) {
      gather(reinterpret_cast<char*>(region->undefined.data()) + index * sizeof(T), out);
      is_suspect |= holds(out, T(~T(0)));
    }
    gather(region->data + index * sizeof(T), out);
    if (region->may_hold_poison) is_suspect |= sizeof(T) == 1 || holds(out, T(u64(POISON) << 32 | POISON));
  }
  if (is_suspect) return false;
  for (int index = 0; index < op.results; ++index) {
    u64* out = loaded[index].of;
    for (int lane = 0; lane < LANES && type.sign; ++lane) out[lane] = type(out[lane]);
    const bool may_point = sizeof(T) == 8 && region->space == PARAMETERS && !spread && out[0] >> 16;
    const Region* origin = may_point ? step.launch.region_at(out[0]) : nullptr;
    step.set_result(index, out, 0, origin ? origin->number : NO_ORIGIN);
  }
  if (!races::are_checked(step, *region, READS)) return true;
  // Where all lanes read one address, two of them can stand for the rest.
  const Mask readers = spread ? step.mask : (step.mask & -step.mask) | std::bit_floor(step.mask);
  for_lanes(readers, [&](int lane) {
    races::note<READS>(step, lane, *region, offsets[lane], op.results * sizeof(T), false);
  });
  return true;
}

template <class T>
void load(Step& step) {
  const Instruction& op = *step.op;
  const int count = op.results, bytes = count * sizeof(T);
  const Integer type(op.type);
  Addresses addresses(step, 0, Space(op.space), bytes, op.immediate);
  if (load_plainly<T>(step, addresses)) return;
  Mask undefined[8] = {};
  u64* results[8];
  for (int index = 0; index < count; ++index) results[index] = step.result(index);
  for_lanes(step.mask, [&](int lane) {
    const Place place = addresses.place(lane, READS);
    for (int index = 0; index < count; ++index) {
      T value = ~T(0);  // A GPU would read garbage, so a stray load gives a NaN.
      if (place.data) {
        std::memcpy(&value, place.data + index * sizeof(T), sizeof(T));
        if (is_undefined<T>(place, index * sizeof(T))) {
          undefined[index] |= 1u << lane;
          remember_undefined(step, place);
        }
      }
      results[index][lane] = type(value);
    }
    if (place.data) note<READS>(step, lane, place, bytes, sizeof(T));
  });
  for (int index = 0; index < count; ++index) step.tag_result(index, undefined[index]);
  if (op.flags & VOLATILE) races::signal(step, true, false);
}

// `undefined` has a bit for each element.
inline void write(Step& step, int lane, const Place& place, const char* data, int bytes, int itemsize,
                  Mask undefined) {
  Region& region = *place.region;
  if (step.launch.request.runs_corners_only && region.size > MOST_STORED_AT_CORNERS) return;
  bool changes = false;
  for (int at = 0; at < bytes; ++at) changes |= place.data[at] != data[at];
  if (place.keeps_flags()) {
    changes |= *place.undefined() && !undefined;
    for (int at = 0; at < bytes; at += itemsize)
      std::memset(place.undefined() + at, undefined >> (at / itemsize) & 1 ? 0xFF : 0, itemsize);
  } else if (undefined) {
    report_undefined(step, 1u << lane);
  }
  std::memcpy(place.data, data, bytes);
  note<WRITES>(step, lane, place, bytes, itemsize, changes);
}

// Does a store to global memory that nothing in the launch has touched, in which each lane follows the last.
// False if it is not one.
template <class T, int COUNT>
bool store_afresh(Step& step, Addresses& addresses) {
  constexpr u64 BYTES = COUNT * sizeof(T);
  u64 offsets[LANES];
  Region* region = step.mask == ~Mask(0) ? addresses.all_within(offsets) : nullptr;
  if (!region || region->space != GLOBAL || step.launch.request.counts_bytes) return false;
  u64 is_odd = step.undefined_guard;
  for (u64 lane = 0; lane < LANES; ++lane) is_odd |= offsets[lane] ^ (offsets[0] + lane * BYTES);
  for (int index = 0; index < COUNT; ++index) is_odd |= step.source_tag(1 + index).undefined;
  if (is_odd || !races::are_checked(step, *region, WRITES)) return false;
  T values[LANES][COUNT];
  T(*memory)[COUNT] = reinterpret_cast<T(*)[COUNT]>(region->data + offsets[0]);
  u32 changes[LANES] = {};
  for (int index = 0; index < COUNT; ++index) {
    const u64* source = step.source(1 + index);
    for (int lane = 0; lane < LANES; ++lane) {
      values[lane][index] = source[lane];
      changes[lane] |= values[lane][index] != memory[lane][index];
    }
  }
  if (!races::note_first_writes(step, *region, offsets[0], BYTES, changes)) return false;
  std::memcpy(memory, values, sizeof(values));
  region->is_written = true;
  ++step.launch.changes;
  return true;
}

template <class T, int COUNT>
[[gnu::flatten]] void store(Step& step) {
  const Instruction& op = *step.op;
  Addresses addresses(step, 0, Space(op.space), COUNT * sizeof(T), op.immediate);
  const u64* sources[COUNT];
  Mask undefined_lanes[COUNT];
  for (int index = 0; index < COUNT; ++index) {
    sources[index] = step.source(1 + index);
    undefined_lanes[index] = step.source_tag(1 + index).undefined | step.undefined_guard;
  }
  for_lanes(store_afresh<T, COUNT>(step, addresses) ? 0 : step.mask, [&](int lane) {
    const Place place = addresses.place(lane, WRITES);
    T values[COUNT];
    Mask undefined = 0;
    for (int index = 0; index < COUNT; ++index) {
      values[index] = sources[index][lane];
      undefined |= (undefined_lanes[index] >> lane & 1) << index;
    }
    if (place.data)
      write(step, lane, place, reinterpret_cast<char*>(values), sizeof(values), sizeof(T), undefined);
  });
  if (addresses.of(step.first_lane()) >> SPACE_SHIFT != LOCAL) {
    step.warp.last_store = step.pc;
    step.warp.last_storers = step.mask;
  }
  if (op.flags & VOLATILE) races::signal(step, false, true);
}

// As `_ATOMICS` in instructions/accesses.py.
enum Atomic { ADD, INC, DEC, ADD_F32, ADD_F64, ADD_NARROW, MIN, MAX, AND, OR, XOR, EXCH, CAS };

inline u64 combined(const Instruction& op, Space space, u64 old, u64 b, u64 c) {
  const Integer t(op.type);
  const Float<float> single(space == GLOBAL ? FLUSHES : 0);
  const Float<double> wide;
  switch (op.variant & 255) {
    case ADD:
      return old + b;
    case INC:
      return t(old) >= t(b) ? 0 : old + 1;
    case DEC:
      return !t(old) || t(old) > t(b) ? b : old - 1;
    case ADD_F32:
      return single.write(single.read(old) + single.read(b));
    case ADD_F64:
      return wide.write(wide.read(old) + wide.read(b));
    case ADD_NARROW: {
      const Narrow format(op.variant >> 8);
      u64 sums = 0;
      for (int at = 0; at < t.bits; at += 16)
        sums |= format.narrowed(format.widened(old >> at) + format.widened(b >> at), 0) << at;
      return sums;
    }
    case MIN:
      return t.rank(old) < t.rank(b) ? old : b;
    case MAX:
      return t.rank(old) > t.rank(b) ? old : b;
    case AND:
      return old & b;
    case OR:
      return old | b;
    case XOR:
      return old ^ b;
    case EXCH:
      return b;
    default:
      return t(old) == t(b) ? c : old;
  }
}

// The lanes take turns. Without a result it is a reduction, which tells its thread nothing.
template <class T>
void atomic(Step& step) {
  const Instruction& op = *step.op;
  const int kind = op.variant & 255;
  Addresses addresses(step, 0, Space(op.space), sizeof(T), op.immediate);
  const u64 *b = step.source(1), *c = step.source(op.sources - 1);
  Mask undefined = 0;
  for_lanes(step.mask, [&](int lane) {
    const Place place = addresses.place(lane, ACCUMULATES);
    T old = ~T(0);
    if (place.data) {
      std::memcpy(&old, place.data, sizeof(T));
      const bool was_undefined = is_undefined<T>(place, 0);
      if (was_undefined) undefined |= 1u << lane, remember_undefined(step, place);
      const bool is_undefined =
          (was_undefined && kind < EXCH) || step.source_tag(kind == CAS ? 2 : 1).undefined >> lane & 1;
      if (place.keeps_flags()) {
        std::memset(place.undefined(), is_undefined ? 0xFF : 0, sizeof(T));
      } else if (is_undefined) {
        report_undefined(step, 1u << lane);
      }
      const T updated = combined(op, place.region->space, old, b[lane], c[lane]);
      if (!step.launch.request.runs_corners_only || place.region->size <= MOST_STORED_AT_CORNERS)
        std::memcpy(place.data, &updated, sizeof(T));
      if (kind <= ADD_NARROW) {
        note<ACCUMULATES>(step, lane, place, sizeof(T), sizeof(T), updated != old);
      } else {
        note<UPDATES>(step, lane, place, sizeof(T), sizeof(T), updated != old);
      }
    }
    if (op.results) step.result(0)[lane] = Integer(op.type)(old);
  });
  if (op.results) step.tag_result(0, undefined);
  races::signal(step, op.results, true);
}

// The sources are the shared address, the global one, and how many bytes to read. The rest are zeros. Until
// its thread has waited for the copy, the destination counts as uninitialised.
inline void start_copy(Step& step) {
  const int size = step.op->immediate;
  Addresses to(step, 0, SHARED, size, 0), from(step, 1, GLOBAL, size, 0);
  for_lanes(step.mask, [&](int lane) {
    PendingCopy copy{lane, step.warp.groups[lane], step.pc, to.of(lane), size, 0, {}};
    const int wanted = std::min<u32>(step.source(2)[lane], size);
    const Place source = wanted ? from.place_of(from.of(lane), lane, READS, wanted) : Place();
    if (source.data) {
      std::memcpy(copy.data, source.data, wanted);
      for (int at = 0; at + 4 <= wanted; at += 4)
        copy.undefined_words |= is_undefined<u32>(source, at) << at / 4;
      note<READS>(step, lane, source, std::bit_floor(u32(wanted)), 1);
    }
    const Place target = to.place(lane, WRITES);
    if (!target.data) return;
    char garbage[16];
    std::memset(garbage, 0xFF, sizeof(garbage));
    // Several threads may copy the same data to one place.
    if (*target.undefined() || std::memcmp(target.data, copy.data, size))
      write(step, lane, target, garbage, size, 4, ~Mask(0));
    step.warp.copies.push_back(copy);
  });
}

inline void commit_copies(Step& step) {
  for_lanes(step.mask, [&](int lane) { ++step.warp.groups[lane]; });
}

// The immediate is how many of the latest groups may stay unfinished.
inline void await_copies(Step& step) {
  Addresses to(step, 0, SHARED, 1, 0);
  const int32_t own_pc = step.pc;
  std::erase_if(step.warp.copies, [&](const PendingCopy& copy) {
    if (!(step.mask >> copy.lane & 1) || copy.group + step.op->immediate >= step.warp.groups[copy.lane])
      return false;
    step.pc = copy.pc;
    const Place target = to.place_of(copy.address, copy.lane, WRITES, copy.size);
    write(step, copy.lane, target, copy.data, copy.size, 4, copy.undefined_words);
    return true;
  });
  step.pc = own_pc;
}

// The sources are the addresses of the format and of the arguments.
inline void print(Step& step) {
  Addresses arguments(step, 1, GLOBAL, 1, 0);
  for_lanes(step.mask, [&](int lane) {
    Printed* printed = step.launch.request.printed.next();
    if (!printed) return;
    printed->format = step.source(0)[lane];
    const Place place = arguments.of(lane) ? arguments.place(lane, READS) : Place();
    if (place.data)
      std::memcpy(printed->arguments, place.data, std::min<u64>(place.region->size - place.offset, 256));
  });
}

// For an address that later loads take apart.
inline void check_alignment(Step& step) {
  Addresses addresses(step, 0, Space(step.op->space), step.op->variant, step.op->immediate);
  for_lanes(step.mask, [&](int lane) { addresses.place_of(addresses.of(lane), lane, READS, 1); });
}

template <class T>
void define_for(const std::string& bits) {
  define("load." + bits, Kind::EFFECT, load<T>);
  define("store." + bits + ".1", Kind::EFFECT, store<T, 1>);
  define("store." + bits + ".2", Kind::EFFECT, store<T, 2>);
  if constexpr (sizeof(T) < 8) define("store." + bits + ".4", Kind::EFFECT, store<T, 4>);
  if constexpr (sizeof(T) > 1) define("atomic." + bits, Kind::EFFECT, atomic<T>);
}

inline void define_all() {
  define_for<u8>("8");
  define_for<uint16_t>("16");
  define_for<u32>("32");
  define_for<u64>("64");
  define("start_copy", Kind::EFFECT, start_copy);
  define("commit_copies", Kind::EFFECT, commit_copies);
  define("await_copies", Kind::EFFECT, await_copies);
  define("check_alignment", Kind::EFFECT, check_alignment);
  define("fence", Kind::EFFECT, races::fence);
  define("print", Kind::EFFECT, print);
}

}  // namespace ptx::accesses
