// What Python has answered for one hook: for single signatures, and for brackets of sizes.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "declined.h"
#include "launch.h"
#include "brackets.h"
#include "signature.h"

namespace dsl_kernels {

// Calls are served by the launch, or else by stock. With no counter, they go to the Python hook.
struct Answer {
  Counter* counter = nullptr;
  bool is_stopgap = false;  // valid only until the missing kernel may have become available
  bool asks_again = false;  // Python may have a launch for a single signature of this bracket.
  std::optional<Launch> launch;
};

// A call that is being looked up, or that is on its way through the Python hook.
struct Question {
  Signature signature;
  uint64_t epoch = 0;
  // Tracing costs more than deciding, so a bracket is requested only for a kind of call
  // (`Signature::kind`) that has been seen before.
  bool is_first = false, wants_bracket = false;
};

// One lock for all tables, so that the fork handlers can take it. Its holder never waits for the
// GIL.
inline std::mutex tables_lock;

class Table {
 public:
  enum Mode { kPassOn, kLookUp, kAskPython };  // as in `table.py`

  std::atomic<Mode> mode = kAskPython;
  std::atomic<int> open_questions = 0;  // Python reads this on each call that reaches it.
  DeclinedCalls declined;               // It is written only under the lock.

  explicit Table(size_t capacity) : capacity_(capacity) {}

  std::shared_ptr<const Answer> find(Question& question) {
    const Signature& signature = question.signature;
    const uint64_t key = signature.key();
    std::lock_guard held(tables_lock);
    ++lookups_;
    question.epoch = epoch_;
    if (const auto found = known_.find(key); found != known_.end() && found->second.is(signature)) {
      const auto& answer = found->second.answer;
      if (answer->counter && !answer->launch) declined.add(key, answer->counter);
      return answer;
    }
    Kind* kind = find_kind(signature);
    if (!kind) {
      add_kind(signature);
      question.is_first = true;
      return nullptr;
    }
    const Descent descent(kind->root.get(), signature.numbers, registers_);
    // An answer for one signature costs more than a descent, so only a repeated signature gets one.
    const bool is_repeated = std::exchange(seen_once_[(key >> 32) % seen_once_.size()], key) == key;
    if (descent.has_arrived()) {
      if (is_repeated && descent.last->answer->asks_again) return nullptr;
      auto answer = filled_in(descent.last->answer);
      if (is_repeated) note(signature, answer);
      return answer;
    }
    question.wants_bracket = brackets_ < kMostBrackets && descent.depth < kDeepest;
    return nullptr;
  }

  // With no steps, the answer is for this signature alone, and its launch has plain integers.
  void learn(const Question& question, std::unique_ptr<Bracket> bracket) {
    const Signature& signature = question.signature;
    std::lock_guard held(tables_lock);
    // The table was invalidated after the question was asked, so the answer may be stale.
    if (question.epoch != epoch_) return;
    has_stopgaps_ |= bracket->answer->is_stopgap;
    if (bracket->steps.empty()) return note(signature, bracket->answer);
    Kind* kind = find_kind(signature);
    if (!kind) return;
    const Descent descent(kind->root.get(), signature.numbers, registers_);
    if (descent.has_arrived()) return;  // Another thread was first.
    ++brackets_;
    ++kind->brackets;
    kind->has_stopgaps |= bracket->answer->is_stopgap;
    if (!kind->root) {
      kind->root = std::move(bracket);
    } else {
      descent.extend(std::move(bracket));
    }
  }

  void forget(bool only_stopgaps) {
    std::lock_guard held(tables_lock);
    ++epoch_;
    if (!only_stopgaps || has_stopgaps_) declined.clear();
    if (!only_stopgaps) {
      known_.clear();
      forget_kinds();
    } else if (has_stopgaps_) {
      std::erase_if(known_, [](const auto& each) { return each.second.answer->is_stopgap; });
      for (auto& [key, kind] : kinds_) {
        if (!kind.has_stopgaps) continue;
        brackets_ -= kind.brackets;
        kind = {kind.words};
      }
    }
    has_stopgaps_ = false;
  }

  size_t size(bool in_brackets) const {
    std::lock_guard held(tables_lock);
    return in_brackets ? brackets_ : known_.size();
  }

  size_t lookups() const {
    std::lock_guard held(tables_lock);
    return lookups_;
  }

 private:
  // A policy that puts an exact size into its answer needs one bracket per size. At these limits we
  // stop asking for brackets. Clearing them and starting again would trace such an op for ever.
  static constexpr size_t kMostBrackets = 1024, kDeepest = 48;

  struct Known {
    Words kind, numbers;
    std::shared_ptr<const Answer> answer;

    bool is(const Signature& other) const { return numbers == other.numbers && kind == other.kind; }
  };

  struct Kind {
    Words words;
    std::unique_ptr<Bracket> root;
    size_t brackets = 0;
    bool has_stopgaps = false;
  };

  // A bracket's answer, with its launch's integers filled in from the latest descent's registers.
  std::shared_ptr<const Answer> filled_in(std::shared_ptr<const Answer> answer) const {
    if (!answer->launch) return answer;
    auto filled = std::make_shared<Answer>(*answer);
    filled->launch->fill_in(registers_);
    return filled;
  }

  void note(const Signature& signature, std::shared_ptr<const Answer> answer) {
    if (known_.size() >= capacity_) known_.clear();
    known_[signature.key()] = {signature.kind, signature.numbers, std::move(answer)};
  }

  Kind* find_kind(const Signature& signature) {
    const auto found = kinds_.find(hash(signature.kind));
    const bool is_there = found != kinds_.end() && found->second.words == signature.kind;
    return is_there ? &found->second : nullptr;
  }

  void add_kind(const Signature& signature) {
    if (kinds_.size() >= capacity_) forget_kinds();
    kinds_[hash(signature.kind)] = {signature.kind};
  }

  void forget_kinds() {
    kinds_.clear();
    brackets_ = 0;
  }

  const size_t capacity_;
  // Both are keyed by hash. On a collision, the later entry replaces the earlier.
  std::unordered_map<uint64_t, Known> known_;
  std::unordered_map<uint64_t, Kind> kinds_;
  std::array<uint64_t, 512> seen_once_{};
  std::vector<int64_t> registers_;
  size_t brackets_ = 0, lookups_ = 0;
  uint64_t epoch_ = 0;
  bool has_stopgaps_ = false;
};

}  // namespace dsl_kernels
