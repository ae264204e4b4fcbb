// Chooses a process's share of the cases, and counts what became of them.
#pragma once

#include <cstdio>
#include <map>
#include <string>

namespace jax_softmax::check {

class Tally {
 public:
  // Takes "i/n" to mean every n-th case, starting with the i-th from 0.
  bool set_share(const char* text) {
    return std::sscanf(text, "%d/%d", &share_, &shares_) == 2 && share_ >= 0 && share_ < shares_;
  }
  void set_filter(std::string text) { filter_ = std::move(text); }
  void set_exclusion(std::string text) { exclusion_ = std::move(text); }
  bool has_filter() const { return !filter_.empty(); }

  // Every process must ask about every case, in the same order.
  bool should_run(const std::string& name) {
    if (!exclusion_.empty() && name.find(exclusion_) != name.npos) return false;
    return name.find(filter_) != name.npos && asked_++ % shares_ == share_;
  }

  // `kind` is the case's line in the table. An empty fault is a pass.
  void record(const std::string& kind, const std::string& name, const std::string& fault) {
    Line& line = lines_[kind];
    ++line.cases;
    if (!fault.empty() && line.failures++ == 0) line.example = name + ": " + fault;
  }

  // Prints a line for each kind that failed, and returns the program's exit status.
  int report(const std::string& title) const {
    int cases = 0, failures = 0;
    for (const auto& [kind, line] : lines_) {
      cases += line.cases;
      failures += line.failures;
      if (line.failures == 0) continue;
      std::printf("FAILED %s %d/%d: %s\n", kind.c_str(), line.failures, line.cases,
                  line.example.c_str());
    }
    std::printf("%s: %d cases, %d failed\n", title.c_str(), cases, failures);
    return failures != 0 || cases == 0;
  }

 private:
  struct Line {
    int cases = 0, failures = 0;
    std::string example;
  };

  int share_ = 0, shares_ = 1, asked_ = 0;
  std::string filter_, exclusion_;
  std::map<std::string, Line> lines_;
};

}  // namespace jax_softmax::check
