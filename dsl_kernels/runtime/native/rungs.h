// Rungs: answers that hold for a range of sizes, with the steps that test whether a call is in it.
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
struct Rung {
  std::vector<Step> steps;
  std::shared_ptr<const Answer> answer;
  size_t first_own_step = 0;
  std::unordered_map<size_t, std::unique_ptr<Rung>> otherwise;  // the next rung, by the failed step
};

// Walks a tree of rungs with a call's numbers, and records where the walk ended.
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

  // Adds `rung` where this walk failed, so that numbers which fail there try it next.
  void extend(std::unique_ptr<Rung> rung) const {
    const auto theirs = last->steps.begin(), ours = rung->steps.begin();
    const auto parting = std::mismatch(theirs, theirs + stopped_at, ours, rung->steps.end());
    rung->first_own_step = parting.second - ours;
    last->otherwise[stopped_at] = std::move(rung);
  }
};

}  // namespace dsl_kernels
