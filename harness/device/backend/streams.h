// The device guard: one card, whose streams and events are those of the timeline.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "timeline.h"

namespace emulator {

inline void check_ordinal(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId current = 0;
  static inline std::atomic<c10::StreamId> handed_out = 0;

  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, CARD, id); }
  static c10::Stream from_pool() {
    return stream(FIRST_SIDE_STREAM + handed_out++ % (STREAMS - FIRST_SIDE_STREAM));
  }

  c10::DeviceType type() const override { return c10::DeviceType::CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return CARD; }
  void setDevice(c10::Device device) const override { check_ordinal(device); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    check_ordinal(device);
    return CARD;
  }

  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return from_pool(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return from_pool(); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current, next.id()));
  }

  // A query always finds the work done, after which a program may count on it.
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Timeline::get().synchronise(stream_number(stream.id()));
  }
  void synchronizeDevice(const c10::DeviceIndex) const override { Timeline::get().synchronise(); }
  void synchronizeEvent(void* event) const override {
    if (event) Timeline::get().synchronise(*static_cast<Moment*>(event));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex,
              const c10::EventFlag) const override {
    if (!*event) *event = new Moment;
    Timeline::get().record(*static_cast<Moment*>(*event), stream_number(stream.id()));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) Timeline::get().wait(stream_number(stream.id()), *static_cast<Moment*>(event));
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    auto elapsed = static_cast<Moment*>(end)->time - static_cast<Moment*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    delete static_cast<Moment*>(event);
  }
};

}  // namespace emulator
