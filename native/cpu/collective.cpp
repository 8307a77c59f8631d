// Collectives over the control channel. Every rank receives every part and reduces them in rank order, so all get the
// same bits. It is for development, not for speed.
#include "core/dispatch.h"
#include "cpu/runtime/stream.h"
#include "group/group.h"

namespace warpstep::cpu {
namespace {

using Parts = std::vector<std::string>;

template <class T>
void reduce(Reduction reduction, const Parts& parts, int64_t first, int64_t count, T* out) {
  using Sum = std::conditional_t<std::is_integral_v<T>, __int128, double>;
  const auto valueAt = [&](size_t rank, int64_t i) {
    T value;
    memcpy(&value, parts[rank].data() + (first + i) * sizeof(T), sizeof(T));
    return Sum(convert<std::conditional_t<std::is_integral_v<T>, int64_t, double>>(value));
  };
  for (int64_t i = 0; i < count; ++i) {
    Sum result = valueAt(0, i);
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      const Sum value = valueAt(rank, i);
      if (reduction == Reduction::Sum || reduction == Reduction::Mean)
        result += value;
      else if (value != value || (reduction == Reduction::Min ? value < result : value > result))
        result = value;
    }
    if (reduction == Reduction::Mean) result /= Sum(parts.size());
    if constexpr (std::is_integral_v<T>)
      out[i] = T(result);
    else
      out[i] = convert<T>(result);
  }
}

// One collective's rounds, numbered on from replay to replay.
class Exchange {
 public:
  Exchange(std::shared_ptr<group::Session> session, uint64_t id, const Collective& collective)
      : session_(std::move(session)), id_(id), op_(collective) {}

  void run() {
    try {
      const int64_t piece = group::kMaxPayload / sizeOf(op_.send.dtype);
      const int64_t total =
          op_.count * (op_.kind == CollectiveKind::ReduceScatter ? session_->membership().worldSize : 1);
      for (int64_t first = 0; first < total; first += piece) runPiece(first, std::min(piece, total - first));
    } catch (...) {
      *op_.failed = 1;
      session_->reportLate(session_->channel().fail(currentError()));
    }
    __atomic_add_fetch(&session_->transport().signals().finished, 1, __ATOMIC_RELEASE);
  }

 private:
  void runPiece(int64_t first, int64_t count) {
    const int rank = session_->membership().rank;
    const size_t bytes = count * sizeOf(op_.send.dtype);
    const auto sends = [&](int sender) { return op_.kind != CollectiveKind::Broadcast || sender == op_.root; };
    const Parts parts = session_->channel().exchange(
        {id_, round_++}, {op_.send.from(first).as<char>(), sends(rank) ? bytes : 0}, std::nullopt);
    for (int sender = 0; sender < int(parts.size()); ++sender) {
      if (!sends(sender)) continue;
      if (parts[sender].size() != bytes)
        throw Error("ERR_COLLECTIVE_MISMATCH", "rank " + std::to_string(sender) + " sent data of another size");
      const int64_t place = first + (op_.kind == CollectiveKind::AllGather ? sender * op_.count : 0);
      if (!op_.reduces()) memcpy(op_.receive.from(place).data, parts[sender].data(), bytes);
    }
    if (!op_.reduces()) return;
    const int64_t ownFirst = op_.kind == CollectiveKind::ReduceScatter ? rank * op_.count : 0;
    const int64_t begin = std::max(first, ownFirst), end = std::min(first + count, ownFirst + op_.count);
    if (begin >= end) return;
    dispatch(Reducible{}, op_.send.dtype, [&](auto tag) {
      reduce(op_.reduction, parts, begin - first, end - begin, op_.receive.as<WS_TYPE(tag)>() + (begin - ownFirst));
    });
  }

  std::shared_ptr<group::Session> session_;
  uint64_t id_, round_ = 0;
  Collective op_;
};

class ChannelTransport final : public group::Transport {
 public:
  group::Signals& signals() override { return signals_; }

  void launch(group::Session& session, warpstep::Stream& stream, const Collective& collective) override {
    auto exchange = std::make_shared<Exchange>(session.shared_from_this(), ++lastId_, collective);
    static_cast<Stream&>(stream).enqueue([exchange] { exchange->run(); });
  }

 private:
  group::Signals signals_{};
  uint64_t lastId_ = 0;
};

}  // namespace

std::unique_ptr<group::Transport> createTransport() { return std::make_unique<ChannelTransport>(); }

}  // namespace warpstep::cpu
