// The order that a GPU would keep between pieces of work, although here each is done at once.
//
// Every stream has a vector clock, and so has the host. Waits and synchronisations join them. Two accesses of
// the same bytes race if one is a write and neither's clock has seen the other. A capture is followed here
// too, since streams enter and leave it through the same waits.
#pragma once

#include <array>
#include <bitset>
#include <chrono>
#include <string>

#include "allocator.h"

namespace emulator {

// Side streams come from a pool of 32, as torch's do. CUDA keeps 1 and 2 as other names for the default.
constexpr int FIRST_SIDE_STREAM = 3;
constexpr int STREAMS = FIRST_SIDE_STREAM + 32;

inline int stream_number(int64_t id) { return id >= FIRST_SIDE_STREAM && id < STREAMS ? int(id) : 0; }

struct VectorClock : std::array<uint64_t, STREAMS> {
  void join(const VectorClock& other) {
    for (int stream = 0; stream < STREAMS; ++stream) at(stream) = std::max(at(stream), other[stream]);
  }
};

struct Moment {
  VectorClock clock{};
  uint64_t capture = 0;  // The one that it was recorded in, if any.
  std::chrono::steady_clock::time_point time;
};

inline bool overlap(const Access& one, const Access& other) {
  auto holds = [](const Access& dense, const Access& inner) {
    if (dense.shape != Access::DENSE) return false;
    const bool has_first = dense.first <= inner.first && inner.first <= dense.last;
    const bool has_last = dense.first <= inner.last && inner.last <= dense.last;
    return inner.shape == Access::SOMEWHERE ? has_first && has_last : has_first || has_last;
  };
  const bool start_together =
      one.shape != Access::SOMEWHERE && other.shape != Access::SOMEWHERE && one.first == other.first;
  return start_together || holds(one, other) || holds(other, one);
}

class Timeline {
 public:
  static constexpr size_t MOST_ACCESSES = 16;  // Of one block.
  static inline thread_local bool is_paused = false;

  static Timeline& get() {
    static Timeline* timeline = [] {
      pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                     [] { get().mutex_.unlock(); });
      return new Timeline;
    }();
    return *timeline;
  }

  // The host gives the stream another piece of work.
  void submit(int stream) {
    std::lock_guard lock(mutex_);
    streams_[stream].join(host_);
    ++streams_[stream][stream];
  }

  // For the work that was submitted last. Returns the race in words, or nothing.
  std::string note(Block& block, Access access) {
    std::lock_guard lock(mutex_);
    const VectorClock& clock = streams_[access.stream];
    access.time = clock[access.stream];
    access.capture = captured_[access.stream] ? capture_ : 0;
    std::string race;
    std::erase_if(block.accesses, [&](const Access& earlier) {
      // What is captured does not run until its graph is replayed.
      if (earlier.capture != access.capture) return earlier.capture && earlier.capture != capture_;
      if (earlier.time > clock[earlier.stream]) {
        if ((earlier.is_write || access.is_write) && overlap(earlier, access))
          race = described(earlier) + ", and " + described(access) + ", with no wait between them";
        return false;
      }
      const bool is_inside = access.first <= earlier.first && earlier.last <= access.last;
      const bool is_implied =
          is_inside && access.shape <= earlier.shape && access.is_write >= earlier.is_write;
      return is_implied || earlier.time <= host_[earlier.stream];
    });
    if (block.accesses.size() == MOST_ACCESSES) block.accesses.erase(block.accesses.begin());
    block.accesses.push_back(access);
    return race;
  }

  void record(Moment& moment, int stream) {
    std::lock_guard lock(mutex_);
    moment = {streams_[stream], captured_[stream] ? capture_ : 0, std::chrono::steady_clock::now()};
  }

  void wait(int stream, const Moment& moment) {
    std::lock_guard lock(mutex_);
    streams_[stream].join(moment.clock);
    if (capture_ && moment.capture == capture_) captured_[stream] = true;
  }

  // In these three the host waits.
  void synchronise(const Moment& moment) {
    std::lock_guard lock(mutex_);
    refuse_if(capture_ && moment.capture == capture_, "waiting for an event");
    host_.join(moment.clock);
  }
  void synchronise(int stream, const char* what = "waiting for a stream") {
    std::lock_guard lock(mutex_);
    refuse_if(captured_[stream], what);
    host_.join(streams_[stream]);
  }
  void synchronise() {
    std::lock_guard lock(mutex_);
    refuse_if(capture_, "waiting for the device");
    for (const VectorClock& clock : streams_) host_.join(clock);
  }

  bool is_capturing(int stream) {
    std::lock_guard lock(mutex_);
    return captured_[stream];
  }

  void begin_capture(int stream) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(stream, "CUDA graphs must be captured on a non-default stream.");
    TORCH_CHECK(!capture_, "the CPU device cannot execute two captures at once; run on a GPU");
    capture_ = ++captures_;
    captured_[origin_ = stream] = true;
    is_invalid_ = false;
  }

  // Returns why the capture failed, or null.
  const char* end_capture() {
    std::lock_guard lock(mutex_);
    bool is_joined = true;
    for (int stream = 0; stream < STREAMS; ++stream)
      is_joined &= !captured_[stream] || streams_[origin_][stream] == streams_[stream][stream];
    capture_ = 0;
    captured_.reset();
    if (is_invalid_) return "CUDA error: operation failed due to a previous error during capture";
    return is_joined ? nullptr : "CUDA error: capturing stream has unjoined work";
  }

 private:
  std::mutex mutex_;
  std::array<VectorClock, STREAMS> streams_{};
  VectorClock host_{};
  std::bitset<STREAMS> captured_;
  uint64_t capture_ = 0;
  uint64_t captures_ = 0;
  int origin_ = 0;
  bool is_invalid_ = false;

  void refuse_if(bool is_captured, const char* what) {
    is_invalid_ |= is_captured;
    TORCH_CHECK(!is_captured, "CUDA error: operation not permitted when stream is capturing: ", what,
                " synchronises with the host");
  }

  static std::string described(const Access& access) {
    const std::string stream =
        access.stream ? "stream " + std::to_string(access.stream) : "the default stream";
    return access.name + std::string(access.is_write ? " writes" : " reads") + " it on " + stream;
  }
};

}  // namespace emulator
