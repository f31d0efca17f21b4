// What Python has answered for one hook: for single signatures, and for rungs of sizes.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "rungs.h"
#include "signature.h"

namespace dsl_kernels {

using Counter = std::shared_ptr<std::atomic<int64_t>>;

// How calls are served: by stock and counted here, or by the Python hook if there is no counter.
struct Answer {
  Counter counter;
};

// A call that is being looked up, or that is on its way through the Python hook.
struct Question {
  Signature signature;
  uint64_t epoch = 0;
  // Tracing takes longer than deciding, so it is only for a kind of call that has come before.
  bool wants_rung = false;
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
    if (const auto found = known_.find(key); found != known_.end() && found->second.is(signature)) {
      return found->second.answer;
    }
    Kind* kind = find_kind(signature);
    if (!kind) return add_kind(signature), nullptr;
    const Descent descent(kind->root.get(), signature.numbers, registers_);
    if (descent.has_arrived()) return note(signature, descent.last->answer);
    question.wants_rung = rungs_ < kMostRungs && descent.depth < kDeepest;
    return nullptr;
  }

  // With no steps, the answer is for this signature alone.
  void learn(const Question& question, std::unique_ptr<Rung> rung, bool is_stopgap) {
    const Signature& signature = question.signature;
    std::lock_guard held(tables_lock);
    if (question.epoch != epoch_) return;  // Python may have decided under what it has forgotten.
    has_stopgaps_ |= is_stopgap;
    note(signature, rung->answer);
    Kind* kind = find_kind(signature);
    if (!kind || rung->steps.empty()) return;
    const Descent descent(kind->root.get(), signature.numbers, registers_);
    if (descent.has_arrived()) return;  // Another thread was first.
    ++rungs_;
    if (!kind->root) {
      kind->root = std::move(rung);
    } else {
      descent.extend(std::move(rung));
    }
  }

  // Stopgaps are rare and brief, so they take everything else with them.
  void forget(bool only_stopgaps) {
    std::lock_guard held(tables_lock);
    ++epoch_;
    if (only_stopgaps && !has_stopgaps_) return;
    has_stopgaps_ = false;
    known_.clear();
    forget_kinds();
  }

  size_t size(bool in_rungs) const {
    std::lock_guard held(tables_lock);
    return in_rungs ? rungs_ : known_.size();
  }

 private:
  // A policy that puts a size into its answer has a rung for each. At these limits we stop asking
  // for rungs. Starting again would have such an op traced for ever.
  static constexpr size_t kMostRungs = 1024, kDeepest = 48;

  struct Known {
    Words kind, numbers;
    std::shared_ptr<const Answer> answer;

    bool is(const Signature& other) const { return numbers == other.numbers && kind == other.kind; }
  };

  struct Kind {
    Words words;
    std::unique_ptr<Rung> root;
  };

  static uint64_t key_of(const Signature& signature) {
    return hash(signature.numbers, hash(signature.kind));
  }

  const std::shared_ptr<const Answer>& note(
      const Signature& signature, const std::shared_ptr<const Answer>& answer) {
    if (known_.size() >= capacity_) known_.clear();
    known_[key_of(signature)] = {signature.kind, signature.numbers, answer};
    return answer;
  }

  Kind* find_kind(const Signature& signature) {
    const auto found = kinds_.find(hash(signature.kind));
    return found != kinds_.end() && found->second.words == signature.kind ? &found->second : nullptr;
  }

  void add_kind(const Signature& signature) {
    if (kinds_.size() >= capacity_) forget_kinds();
    kinds_[hash(signature.kind)] = {signature.kind, nullptr};
  }

  void forget_kinds() {
    kinds_.clear();
    rungs_ = 0;
  }

  const size_t capacity_;
  // By hash. Of two that have the same one, the later stays.
  std::unordered_map<uint64_t, Known> known_;
  std::unordered_map<uint64_t, Kind> kinds_;
  std::vector<int64_t> registers_;
  size_t rungs_ = 0;
  uint64_t epoch_ = 0;
  bool has_stopgaps_ = false;
};

}  // namespace dsl_kernels
