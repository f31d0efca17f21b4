// An answer that holds for many sizes, and the arithmetic that tells which. `tracing.py` writes it.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <unordered_map>
#include <vector>

#include "signature.h"

namespace dsl_kernels {

struct Answer;

// Registers start with a signature's numbers, and each step adds one.
struct Step {
  enum Operation : int64_t {  // as in `tracing.py`
    kConstant, kAdd, kSubtract, kMultiply, kDivide, kRemainder, kShiftLeft, kShiftRight, kAnd, kOr,
    kBitLength, kRequireEqual, kRequireUnequal, kRequireLess, kRequireAtMost,
  };

  Operation operation;
  int64_t left, right;  // registers, or for a constant, its value and 0

  bool operator==(const Step&) const = default;

  // False where a requirement fails, or where 64 bits would not give what Python's integers do.
  bool run(const int64_t* registers, int64_t& result) const {
    if (operation == kConstant) return result = left, true;
    const int64_t a = registers[left], b = registers[right];
    switch (operation) {
      case kAdd: return !__builtin_add_overflow(a, b, &result);
      case kSubtract: return !__builtin_sub_overflow(a, b, &result);
      case kMultiply: return !__builtin_mul_overflow(a, b, &result);
      case kDivide:
      case kRemainder: {
        if (b == 0 || a == INT64_MIN) return false;
        const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = operation == kDivide ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
        return true;
      }
      case kShiftLeft:
        return 0 <= b && b < 63 && !__builtin_mul_overflow(a, int64_t{1} << b, &result);
      case kShiftRight: return result = a >> std::clamp<int64_t>(b, 0, 63), b >= 0;
      case kAnd: return result = a & b, true;
      case kOr: return result = a | b, true;
      case kBitLength: return result = std::bit_width(a < 0 ? 0 - uint64_t(a) : uint64_t(a)), true;
      case kRequireEqual: return a == b;
      case kRequireUnequal: return a != b;
      case kRequireLess: return a < b;
      case kRequireAtMost: return a <= b;
      default: return false;
    }
  }
};

// One path through an op's policy. Paths agree up to the first comparison on which they differ,
// so they form a tree, and finding a call's path costs about as much as following it.
struct Rung {
  std::vector<Step> steps;
  std::shared_ptr<const Answer> answer;
  size_t first_own_step = 0;
  std::unordered_map<size_t, std::unique_ptr<Rung>> otherwise;  // by the step that failed
};

// Where a call's numbers lead in a tree of rungs.
class Descent {
 public:
  Rung* last = nullptr;
  size_t stopped_at = 0;
  size_t depth = 0;

  Descent(Rung* root, const Words& numbers, std::vector<int64_t>& registers) {
    registers.assign(numbers.begin(), numbers.end());
    for (Rung* rung = root; rung; ++depth) {
      last = rung;
      registers.resize(numbers.size() + rung->steps.size());
      int64_t* results = registers.data() + numbers.size();
      for (stopped_at = rung->first_own_step; stopped_at < rung->steps.size(); ++stopped_at) {
        if (!rung->steps[stopped_at].run(registers.data(), results[stopped_at])) break;
      }
      const auto next = rung->otherwise.find(stopped_at);
      rung = next == rung->otherwise.end() ? nullptr : next->second.get();
    }
  }

  bool has_arrived() const { return last && stopped_at == last->steps.size(); }

  // Makes `rung` the next that such numbers try.
  void extend(std::unique_ptr<Rung> rung) const {
    const auto theirs = last->steps.begin(), ours = rung->steps.begin();
    const auto parting = std::mismatch(theirs, theirs + stopped_at, ours, rung->steps.end());
    rung->first_own_step = parting.second - ours;
    last->otherwise[stopped_at] = std::move(rung);
  }
};

}  // namespace dsl_kernels
