// Brackets: answers that hold for a range of sizes, with the steps that test for that range.
#pragma once

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <vector>

#include "signature.h"
#include "steps.h"

namespace dsl_kernels {

struct Answer;

// One path through an op's policy. Paths agree up to the first comparison on which they differ,
// so they form a tree, and finding a call's path costs about as much as following it.
struct Bracket {
  std::vector<Step> steps;
  std::shared_ptr<const Answer> answer;
  size_t first_own_step = 0;
  std::unordered_map<size_t, std::unique_ptr<Bracket>> otherwise;  // the next, by the failed step
};

// Walks a tree of brackets with a call's numbers, and records where the walk ended.
class Descent {
 public:
  Bracket* last = nullptr;
  size_t stopped_at = 0;
  size_t depth = 0;

  Descent(Bracket* root, const Words& numbers, std::vector<int64_t>& registers) {
    registers.assign(numbers.begin(), numbers.end());
    for (Bracket* bracket = root; bracket; ++depth) {
      last = bracket;
      registers.resize(numbers.size() + bracket->steps.size());
      int64_t* results = registers.data() + numbers.size();
      for (stopped_at = bracket->first_own_step; stopped_at < bracket->steps.size(); ++stopped_at) {
        if (!bracket->steps[stopped_at].run(registers.data(), results[stopped_at])) break;
      }
      const auto next = bracket->otherwise.find(stopped_at);
      bracket = next == bracket->otherwise.end() ? nullptr : next->second.get();
    }
  }

  bool has_arrived() const { return last && stopped_at == last->steps.size(); }

  // Adds `bracket` where this walk failed, so that numbers which fail there try it next.
  void extend(std::unique_ptr<Bracket> bracket) const {
    const auto theirs = last->steps.begin(), ours = bracket->steps.begin();
    const auto parting = std::mismatch(theirs, theirs + stopped_at, ours, bracket->steps.end());
    bracket->first_own_step = parting.second - ours;
    last->otherwise[stopped_at] = std::move(bracket);
  }
};

}  // namespace dsl_kernels
