// Loads, stores, atomics, and conversions between state spaces.
#include "memory.h"
#include "updates.h"

namespace {

constexpr size_t MAX_ACCESS_BYTES = 32;

// Acquire and release order nothing here, so code that synchronises through them is reported as racing.
Atomicity take_semantics(Instruction &in) {
  in.take_one_of({"cta", "cluster", "gpu", "sys"});
  in.take("weak");
  return Atomicity(!in.take_one_of({"volatile", "relaxed", "acquire", "release", "acq_rel"}).empty());
}

void take_cache_hints(Instruction &in) {
  in.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  in.take_one_of({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  in.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
}

std::vector<Register> take_vector(Instruction &in, size_t at, Type type) {
  const size_t count = in.take("v2") ? 2 : in.take("v4") ? 4 : in.take("v8") ? 8 : 1;
  if (in.list(at).size() != count || count * type.bytes() > MAX_ACCESS_BYTES)
    in.refuse("wrong size of vector");
  return in.list(at);
}

Action load_values(Instruction &in) {
  const Atomicity atomicity = take_semantics(in);
  take_cache_hints(in), in.take("nc"), in.expect_operands(2);
  const Type type = in.take_type();
  return [=, results = take_vector(in, 0, type), from = in.address(1, in.take_space())](Warp &warp) {
    uint8_t bytes[MAX_ACCESS_BYTES + 8] = {};
    for (int lane : each(warp.active)) {
      load(warp, lane, from.space, warp.address(from, lane), bytes, results.size() * type.bytes(), atomicity);
      for (size_t at = 0; at < results.size(); at++) {
        U value;
        std::memcpy(&value, bytes + at * type.bytes(), 8);
        warp[results[at]][lane] = type.extend(value);
      }
    }
    if (atomicity) warp.yield();
  };
}

Action store_values(Instruction &in) {
  const Atomicity atomicity = take_semantics(in);
  take_cache_hints(in), in.expect_operands(2);
  const Type type = in.take_type();
  return [=, sources = take_vector(in, 1, type), to = in.address(0, in.take_space())](Warp &warp) {
    uint8_t bytes[MAX_ACCESS_BYTES + 8];
    const uint32_t size = sources.size() * type.bytes();
    for (int lane : each(warp.active)) {
      for (size_t at = 0; at < sources.size(); at++)
        std::memcpy(bytes + at * type.bytes(), &warp[sources[at]][lane], 8);
      store(warp, lane, locate(warp, lane, to.space, warp.address(to, lane), size, size), bytes, size,
            atomicity);
    }
  };
}

// `st.async` goes to the shared memory of a block of the cluster, and completes on an mbarrier there.
Action start_store(Instruction &in) {
  in.take("weak"), in.require("shared::cluster"), in.require("mbarrier::complete_tx::bytes");
  in.expect_operands(3);
  const Type type = in.take_type();
  const Address to = in.address(0, Space::CLUSTER), signal = in.address(2, Space::CLUSTER);
  return [=, sources = take_vector(in, 1, type)](Warp &warp) {
    const uint32_t size = sources.size() * type.bytes();
    for (int lane : each(warp.active)) {
      std::array<uint8_t, MAX_ACCESS_BYTES + 8> bytes;
      for (size_t at = 0; at < sources.size(); at++)
        std::memcpy(&bytes[at * type.bytes()], &warp[sources[at]][lane], 8);
      const Place place = locate_shared(warp, lane, to.space, warp.address(to, lane), size, size);
      const auto barrier = Mbarrier::beside(place, warp, lane, signal.space, warp.address(signal, lane));
      AsyncOperation operation(warp, 1u << lane, Proxy::GENERIC);
      operation.writes(place, size);
      operation.effect = [=] { std::memcpy(place.data, bytes.data(), size); };
      barrier->defer(std::move(operation), size);
    }
  };
}

// `atom` returns the old value, and `red` does not.
template <bool RETURNS>
Action atomic(Instruction &in) {
  take_semantics(in);
  const Type type = in.take_type();
  const Address at = in.address(RETURNS, in.take_space());
  const Register result = RETURNS ? in.value(0) : Register{}, b = in.value(RETURNS + 1),
                 c = in.value(in.operands.size() - 1);
  return [=, update = take_update(in, type)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const Place place = locate(warp, lane, at.space, warp.address(at, lane), type.bytes(), type.bytes());
      U old = 0;
      std::memcpy(&old, place.data, type.bytes());
      const U updated =
          update(type.extend(old), type.extend(warp[b][lane]), type.extend(warp[c][lane]), !place.block);
      store(warp, lane, place, &updated, type.bytes(), ATOMIC);
      if (RETURNS) warp[result][lane] = old;
    }
    warp.yield();
  };
}

Action convert_address(Instruction &in) {
  const bool is_from_generic = in.take("to");
  in.require("u64"), in.expect_operands(2);
  return [=, space = in.take_space(), result = in.value(0), source = in.value(1)](Warp &warp) {
    const U window = window_of(warp.launch, space);
    for (int lane : each(warp.active))
      warp[result][lane] = warp[source][lane] + (is_from_generic ? -window : window);
  };
}

Action is_in_space(Instruction &in) {
  return lanewise(in, [asked = in.take_space()](U address) {
    Space space = Space::GENERIC;
    resolve_generic(space, address);
    return space == asked || (space == Space::CLUSTER && asked == Space::SHARED && !(address >> RANK_SHIFT));
  });
}

// The same place in the shared memory of another block of the cluster.
Action map_address(Instruction &in) {
  const U window = in.take_space() == Space::GENERIC ? SHARED_WINDOW : 0;
  in.take_type();
  return lanewise(in, [=](U address, uint32_t rank) {
    return window | (rank + 1ull) << RANK_SHIFT | (address & low_bits(RANK_SHIFT));
  });
}

const Opcodes OPCODES = {
    {"ld", load_values},       {"st", store_values},      {"atom", atomic<true>}, {"red", atomic<false>},
    {"cvta", convert_address}, {"isspacep", is_in_space}, {"mapa", map_address}, {"st.async", start_store},
};

}  // namespace
