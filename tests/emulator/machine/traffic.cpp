#include "machine/traffic.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "machine/threads.h"

namespace torchragged::emulator {
namespace {

constexpr int kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

struct Record {
  std::string kernel;
  int64_t blocks, shared_bytes;
  int64_t shared_requests = 0, bank_conflicts = 0;
  int64_t global_accesses = 0, global_bytes = 0, distinct_bytes = 0, sectors = 0;
};

struct LaneAccess {
  uint64_t address = 0;
  int bytes = 0;
};

using Request = std::array<LaneAccess, kWarpSize>;

struct Stream {
  std::vector<Request> requests;
  std::array<size_t, kWarpSize> made{};
};

bool enabled = false;
std::vector<Record> records;
std::map<std::tuple<Space, int, unsigned, unsigned>, Stream> streams;  // By warp, line and column.

// Wide accesses are served 128 bytes at a time: 16 or 8 lanes.
void count_shared(const Request& request, Record& record) {
  const int widest = std::ranges::max(request, {}, &LaneAccess::bytes).bytes;
  const int lanes = kBanks * kBankBytes / std::max(widest, kBankBytes);
  ++record.shared_requests;
  for (int first = 0; first < kWarpSize; first += lanes) {
    std::array<int, kBanks> depth{};
    uint64_t words[kBanks][kWarpSize];  // The different words asked of each bank.
    for (const auto [address, bytes] : std::span(request).subspan(first, lanes)) {
      for (int at = 0; at < bytes; at += kBankBytes) {
        const uint64_t word = (address + at) / kBankBytes, bank = word % kBanks;
        if (std::count(words[bank], words[bank] + depth[bank], word) == 0) {
          words[bank][depth[bank]++] = word;
        }
      }
    }
    record.bank_conflicts += std::max(std::ranges::max(depth) - 1, 0);
  }
}

void count_global(const Request& request, Record& record) {
  std::map<uint64_t, uint64_t> used;  // A bit for each byte of a sector.
  for (const auto [address, bytes] : request) {
    if (bytes == 0) continue;
    ++record.global_accesses;
    record.global_bytes += bytes;
    used[address / kSectorBytes] |= ((uint64_t{1} << bytes) - 1) << address % kSectorBytes;
  }
  record.sectors += static_cast<int64_t>(used.size());
  for (const auto& sector : used) record.distinct_bytes += __builtin_popcountll(sector.second);
}

}  // namespace

void count_traffic(bool counting) { enabled = counting; }

void record_launch(const std::string& kernel, const LaunchShape& shape) {
  records.push_back({kernel, shape.grid.x * shape.grid.y * shape.grid.z, shape.shared_bytes});
}

void record_access(Space space, uint64_t address, int bytes, Site site) {
  if (!enabled) return;
  const int lane = this_thread() % kWarpSize;
  Stream& stream = streams[{space, this_thread() / kWarpSize, site.line(), site.column()}];
  if (stream.made[lane] == stream.requests.size()) stream.requests.emplace_back();
  stream.requests[stream.made[lane]++][lane] = {address, bytes};
}

void count_block_traffic() {
  for (const auto& [key, stream] : streams) {
    const auto count = std::get<Space>(key) == Space::kShared ? count_shared : count_global;
    for (const Request& request : stream.requests) count(request, records.back());
  }
  streams.clear();
}

// One line for each launch since the last call, with the fields of harness.Launch.
TR_EXPORT const char* emulator_take_records() {
  static std::string text;
  std::ostringstream lines;
  for (const Record& record : records) {
    lines << record.kernel;
    for (const int64_t field :
         {record.blocks, record.shared_bytes, record.shared_requests, record.bank_conflicts,
          record.global_accesses, record.global_bytes, record.distinct_bytes, record.sectors}) {
      lines << '\t' << field;
    }
    lines << '\n';
  }
  records.clear();
  return (text = lines.str()).c_str();
}

}  // namespace torchragged::emulator
