// The arithmetic that a policy did on traced integers. `tracing.py` writes it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace dsl_kernels {

// One operation of a trace. The registers start with a signature's numbers, and each step appends
// one register.
struct Step {
  enum Operation : int64_t {  // as in `tracing.py`
    kConstant, kAdd, kSubtract, kMultiply, kDivide, kRemainder, kShiftLeft, kShiftRight, kAnd, kOr,
    kBitLength, kRequireEqual, kRequireUnequal, kRequireLess, kRequireAtMost,
  };

  Operation operation;
  int64_t left, right;  // registers, or for a constant, its value and 0

  bool operator==(const Step&) const = default;

  // Returns false if a requirement fails, or if 64-bit arithmetic would differ from Python's.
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

}  // namespace dsl_kernels
