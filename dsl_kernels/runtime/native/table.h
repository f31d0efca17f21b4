// What Python has answered for one hook, by signature.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "signature.h"

namespace dsl_kernels {

using Counter = std::shared_ptr<std::atomic<int64_t>>;

// How calls are served: by stock and counted here, or by the Python hook if there is no counter.
struct Answer {
  Counter counter;
};

// A call that the table has no answer for, on its way through the Python hook.
struct Question {
  const Signature& signature;
  uint64_t epoch = 0;
};

// One for all tables, so that a fork can take it. Its holder never waits for the GIL.
inline std::mutex tables_lock;

class Table {
 public:
  enum Mode { kPassOn, kLookUp, kAskPython };  // as in `table.py`

  std::atomic<Mode> mode = kAskPython;
  std::atomic<int> open_questions = 0;  // Python reads this on each call that reaches it.

  explicit Table(size_t capacity) : capacity_(capacity) {}

  std::shared_ptr<const Answer> find(Question& question) {
    const Signature& signature = question.signature;
    const uint64_t key = key_of(signature);
    std::lock_guard held(tables_lock);
    question.epoch = epoch_;
    const auto found = known_.find(key);
    if (found == known_.end()) return nullptr;
    const Known& known = found->second;
    const bool is_same = known.numbers == signature.numbers && known.kind == signature.kind;
    return is_same ? known.answer : nullptr;
  }

  void learn(const Question& question, std::shared_ptr<const Answer> answer, bool is_stopgap) {
    const Signature& signature = question.signature;
    std::lock_guard held(tables_lock);
    if (question.epoch != epoch_) return;  // Python may have decided under what it has forgotten.
    has_stopgaps_ |= is_stopgap;
    if (known_.size() >= capacity_) known_.clear();
    known_[key_of(signature)] = {signature.kind, signature.numbers, std::move(answer)};
  }

  // Stopgaps are rare and brief, so they take everything else with them.
  void forget(bool only_stopgaps) {
    std::lock_guard held(tables_lock);
    ++epoch_;
    if (only_stopgaps && !has_stopgaps_) return;
    has_stopgaps_ = false;
    known_.clear();
  }

  size_t size() const {
    std::lock_guard held(tables_lock);
    return known_.size();
  }

 private:
  struct Known {
    Words kind, numbers;
    std::shared_ptr<const Answer> answer;
  };

  static uint64_t key_of(const Signature& signature) {
    return hash(signature.numbers, hash(signature.kind));
  }

  const size_t capacity_;
  std::unordered_map<uint64_t, Known> known_;  // Of two signatures with one hash, the later stays.
  uint64_t epoch_ = 0;
  bool has_stopgaps_ = false;
};

}  // namespace dsl_kernels
