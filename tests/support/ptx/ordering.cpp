#include "ordering.h"

#include <algorithm>

void Times::set(size_t agent, Time time) {
  if (agent >= of_agent.size()) of_agent.resize(agent + 1);
  of_agent[agent] = time;
}

void Times::join(const Times &other) {
  if (other.of_agent.size() > of_agent.size()) of_agent.resize(other.of_agent.size());
  for (size_t agent = 0; agent < other.of_agent.size(); agent++)
    of_agent[agent] = std::max(of_agent[agent], other.of_agent[agent]);
}

namespace {

// The lanes of `earlier` that `times` does not cover. A warp awaits an operation as one, so any lane of
// it vouches for the others.
Lanes uncovered(const Access &earlier, const Times &times, Lanes own = 0) {
  if (earlier.time == NOT_LANDED) return earlier.lanes;
  Lanes lanes = 0;
  for (int lane : each(earlier.lanes & ~own))
    if (times[earlier.first_agent + lane] < earlier.time) lanes |= 1u << lane;
  return earlier.operation && lanes != earlier.lanes ? 0 : lanes;
}

Lanes unordered(const Access &earlier, const Access &later, const Clock &clock) {
  return uncovered(earlier, clock.seen, earlier.first_agent == later.first_agent ? later.lanes : 0);
}

[[noreturn]] void report(const char *kind, Access earlier, Lanes lanes, const Access &later, uint32_t word) {
  earlier.lanes = lanes;
  throw Conflict{kind, earlier, 4 * word + first_of(earlier.bytes & later.bytes)};
}

void check_against_writes(const std::vector<Access> &writes, const Access &access, const Clock &clock,
                          uint32_t word, bool changes_nothing) {
  for (const Access &earlier : writes) {
    if (!(earlier.bytes & access.bytes) || (earlier.is_atomic && access.is_atomic)) continue;
    if (const Lanes lanes = unordered(earlier, access, clock)) {
      if (changes_nothing && earlier.line == access.line && !earlier.operation) continue;
      report(RACE, earlier, lanes, access, word);
    }
    if (access.proxy == Proxy::ASYNC && earlier.proxy == Proxy::GENERIC)
      if (const Lanes lanes = uncovered(earlier, clock.fenced))
        report(MISSING_FENCE, earlier, lanes, access, word);
  }
}

void check_against_reads(const std::vector<Access> &reads, const Access &access, const Clock &clock,
                         uint32_t word) {
  for (const Access &earlier : reads) {
    if (!(earlier.bytes & access.bytes) || (earlier.is_atomic && access.is_atomic)) continue;
    if (const Lanes lanes = unordered(earlier, access, clock)) report(RACE, earlier, lanes, access, word);
  }
}

// Whatever races with an access that happens before `access` also races with `access`.
void forget_covered(std::vector<Access> &accesses, const Access &access, const Clock &clock) {
  for (Access &earlier : accesses)
    if ((earlier.is_atomic || !access.is_atomic) && !unordered(earlier, access, clock))
      earlier.bytes &= ~access.bytes;
  const auto is_gone = [](const Access &earlier) { return !earlier.bytes; };
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_gone), accesses.end());
}

// The lanes of one instruction share a record.
bool merge_into_last(std::vector<Access> &accesses, const Access &access) {
  if (accesses.empty()) return false;
  Access &last = accesses.back();
  if (last.line != access.line || last.first_agent != access.first_agent || last.time != access.time ||
      last.bytes != access.bytes || last.operation != access.operation)
    return false;
  last.lanes |= access.lanes;
  return true;
}

}  // namespace

void Shadow::reset(size_t bytes) {
  const size_t count = (bytes + 3) / 4;
  if (count > words.size()) words.resize(count);
  for (size_t word = 0; word < count; word++) words[word].writes.clear(), words[word].reads.clear();
}

void Shadow::record(Access access, const Clock &clock, uint32_t address, uint32_t bytes,
                    bool changes_nothing) {
  for (uint32_t at = address, end = address + bytes; at < end; at = at / 4 * 4 + 4) {
    auto &[writes, reads] = words[at / 4];
    access.bytes = low_bits(std::min(end - at, 4u)) << at % 4 & 0xf;
    check_against_writes(writes, access, clock, at / 4, changes_nothing);
    if (access.writes) {
      check_against_reads(reads, access, clock, at / 4);
      forget_covered(reads, access, clock);
      forget_covered(writes, access, clock);
      if (!merge_into_last(writes, access)) writes.push_back(access);
    } else if (!merge_into_last(reads, access)) {
      if (reads.size() == reads.capacity()) forget_covered(reads, access, clock);
      reads.push_back(access);
    }
  }
}

void Shadow::land(uint32_t operation, uint32_t address, uint32_t bytes, uint32_t first_agent, Lanes lanes,
                  Time time) {
  for (uint32_t word = address / 4; 4 * word < address + bytes; word++)
    for (std::vector<Access> *accesses : {&words[word].writes, &words[word].reads})
      for (Access &access : *accesses)
        if (access.operation == operation)
          access.first_agent = first_agent, access.lanes = lanes, access.time = time;
}
