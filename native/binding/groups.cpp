#include "binding/call.h"
#include "core/latch.h"
#include "group/group.h"

namespace warpstep::binding {
namespace {

using Notes = std::vector<std::string>;

std::unique_ptr<group::Transport> transportFor([[maybe_unused]] Device& device,
                                               [[maybe_unused]] const group::Endpoint& hub) {
#ifdef WARPSTEP_WITH_CUDA
  if (!device.isCpu()) return cuda::createTransport(device, hub);
#endif
  return cpu::createTransport();
}

std::vector<group::Digest> digests(Call& call, size_t count) {
  const auto [data, bytes] = call.bytes();
  require(bytes == count * sizeof(group::Digest), "expected 32 bytes for each digest");
  std::vector<group::Digest> all(count);
  memcpy(all.data(), data, bytes);
  return all;
}

std::string hexOf(const std::string& bytes) {
  std::string hex;
  for (const uint8_t byte : bytes) hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  return hex;
}

Napi::Array toJs(Napi::Env env, const Notes& notes) {
  auto array = Napi::Array::New(env);
  for (uint32_t rank = 0; rank < notes.size(); ++rank) array[rank] = notes[rank];
  return array;
}

// Returns a promise of what `body` returns on a thread of its own. `after` then runs on the JavaScript thread.
void promiseOf(
    Call& call, Group& group, std::function<Notes(group::Session&)> body, std::function<void()> after = [] {}) {
  struct Outcome {
    Notes notes;
    std::optional<Error> failure;
  };
  const auto outcome = std::make_shared<Outcome>();
  call.returnsPromise(
      [&](const auto& ticket) {
        group.inBackground([ticket, outcome, body, &session = group.session()] {
          try {
            outcome->notes = body(session);
          } catch (...) {
            outcome->failure = currentError();
          }
        });
      },
      [outcome, after, env = call.env()] {
        if (outcome->failure) throw *outcome->failure;
        after();
        return toJs(env, outcome->notes);
      });
}

}  // namespace

WS_EXPORT_ENUM(CollectiveKind);
WS_EXPORT_ENUM(Reduction);

WS_EXPORT(ncclVersion) {
  [[maybe_unused]] const std::string path = call.string();
  call.returnsNumber(0);
#ifdef WARPSTEP_WITH_CUDA
  call.returnsNumber(cuda::ncclVersion(path));
#endif
}

WS_EXPORT(createGroup) {
  Device& device = call.device();
  const group::Membership membership{int(call.count(1023)),
                                     int(call.count(1024)),
                                     {call.string(), int(call.count(65535))},
                                     std::chrono::milliseconds(call.count(int64_t(1) << 40))};
  require(membership.rank < membership.worldSize, "expected a rank in the world");
  std::optional<group::Admission> admission;
  if (membership.rank == 0) admission = {digests(call, 1)[0], digests(call, membership.worldSize)};
  call.returnsHandle(std::make_shared<Group>(
      device, std::make_shared<group::Session>(device, membership, admission, transportFor(device, membership.hub))));
}

WS_EXPORT(groupEndpoint) {
  auto& session = call.object<Group>().session();
  auto endpoint = Napi::Object::New(call.env());
  endpoint["port"] = session.membership().hub.port;
  endpoint["localAddress"] = session.channel().localAddress();
  call.returns(endpoint);
}

WS_EXPORT(fetchChallenge) {
  promiseOf(call, call.object<Group>(),
            [](group::Session& session) { return Notes{hexOf(session.channel().fetchChallenge())}; });
}

WS_EXPORT(connectGroup) {
  auto& group = call.object<Group>();
  const group::Digest answer = digests(call, 1)[0];
  const std::string libraryPath = call.string();
  group.beginConnecting();
  promiseOf(call, group, [=](group::Session& session) { return session.connect(answer, libraryPath), Notes{}; });
}

WS_EXPORT(agree) {
  auto& session = call.object<Group>().session();
  const std::string description = call.string(), note = call.string();
  // A worker that is being terminated can run no JavaScript, and its thread cannot end while it waits here.
  const auto isTerminated = [env = call.env()] {
    napi_value result = nullptr;
    return napi_coerce_to_bool(env, env.Undefined(), &result) != napi_ok;
  };
  call.returns(toJs(call.env(), session.agree(session.takeTurn(), description, note, std::nullopt, isTerminated)));
}

WS_EXPORT(takeTurn) { call.returnsNumber(double(call.object<Group>().session().takeTurn())); }

WS_EXPORT(failGroup) {
  auto& session = call.object<Group>().session();
  session.channel().fail({"ERR_PEER_LOST", call.string()});
}

WS_EXPORT(meet) {
  Stream& stream = call.stream();
  auto& group = call.object<Group>();
  const uint64_t turn = call.count();
  const std::string description = call.string(), note = call.string();
  const bool throwsLateError = call.flag();
  require(!stream.capturing(), "a capture cannot be waited for");
  const auto drained = std::make_shared<Latch>();
  const LateError late = noLateError();
  if (throwsLateError) stream.runOnHost(stream.device().faults().collectInto(late));
  stream.runOnHost([drained] { drained->open(); });
  promiseOf(
      call, group,
      [=](group::Session& session) {
        while (!drained->waitFor(group::kTick)) {
          if (const auto failure = session.channel().failure()) session.throwFailure(*failure);
        }
        return session.agree(turn, description, note);
      },
      [&device = stream.device(), late] { device.throwLateError(late); });
}

WS_EXPORT(collective) {
  Stream& stream = call.stream();
  auto& group = call.object<Group>();
  const int worldSize = group.session().membership().worldSize;
  Collective op{call.choice<CollectiveKind>(),
                call.choice<Reduction>(),
                int(call.count(worldSize - 1)),
                call.count(),
                {},
                {},
                nullptr};
  const auto countFor = [&](CollectiveKind whole) { return times(op.count, op.kind == whole ? worldSize : 1); };
  op.send = call.dense(countFor(CollectiveKind::ReduceScatter), op.reduces() ? Reducible::kMask : AnyType::kMask);
  op.receive = call.dense(countFor(CollectiveKind::AllGather), only(op.send.dtype));
  op.failed = call.dense(1, only(DType::Int32)).as<int32_t>();
  group.launch(stream, op);
}

WS_EXPORT(closeGroup) {
  auto& group = call.object<Group>();
  group.dropGraphs();
  promiseOf(call, group, [](group::Session& session) { return session.leave(), session.awaitAbort(), Notes{}; });
}

}  // namespace warpstep::binding
