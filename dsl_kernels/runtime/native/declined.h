// The calls that were recently left to stock, in a form that is read without a lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace dsl_kernels {

// Counts calls for `stats()`. It is never freed, so a thread may use one that it has just read.
using Counter = std::atomic<int64_t>;

// Only a signature's 64-bit key is compared. Stock can serve any call, so a collision is harmless.
class DeclinedCalls {
 public:
  // The counter for such calls, or null if the key is not here.
  Counter* find(uint64_t key) const {
    const Slot& slot = slots_[place_of(key)];
    return slot.key.load(std::memory_order_acquire) == key ? slot.counter.load() : nullptr;
  }

  void add(uint64_t key, Counter* counter) {
    Slot& slot = slots_[place_of(key)];
    slot.counter.store(counter, std::memory_order_relaxed);
    slot.key.store(key, std::memory_order_release);
  }

  void clear() {
    for (Slot& slot : slots_) slot.key.store(0, std::memory_order_relaxed);
  }

 private:
  static constexpr int kPlaceBits = 8;

  struct Slot {
    std::atomic<uint64_t> key = 0;
    std::atomic<Counter*> counter = nullptr;
  };

  static size_t place_of(uint64_t key) { return key >> (64 - kPlaceBits); }

  std::array<Slot, 1 << kPlaceBits> slots_;
};

}  // namespace dsl_kernels
