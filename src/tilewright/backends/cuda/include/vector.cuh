// A thread's TW_LANES elements, and moving them. The names are those of the CPU's vectors.

typedef uint32_t tw_lanes;
#define TW_ALL ((1u << TW_LANES) - 1)
#define TW_UNROLL_LANES TW_UNROLL
#define TW_EACH_LANE TW_UNROLL for (int l = 0; l < TW_LANES; l++)

#include "index.h"

// Held as 32-bit words, so that narrow elements share registers as they share memory.
template <class E> struct tw_vector {
  static constexpr int SIZE = sizeof(E), BYTES = TW_LANES * SIZE, WORDS = (BYTES + 3) / 4;
  static constexpr bool IS_FLOAT = E(0.5) != 0;
  uint32_t word[WORDS];

  TW_METHOD E operator[](int l) const {
    if constexpr (SIZE == 8) {
      const uint64_t bits = (uint64_t)word[2 * l + 1] << 32 | word[2 * l];
      if constexpr (IS_FLOAT) return tw_double_of(bits);
      else return (E)bits;
    } else if constexpr (IS_FLOAT) {
      return tw_float_of(word[l]);
    } else {
      return (E)(word[l * SIZE / 4] >> l * SIZE % 4 * 8);
    }
  }

  // A narrow lane must hold zero before.
  TW_METHOD void set(int l, E value) {
    uint64_t bits;
    if constexpr (IS_FLOAT) bits = tw_bits_of(value);
    else bits = (uint64_t)value;
    if constexpr (SIZE == 8) word[2 * l] = (uint32_t)bits, word[2 * l + 1] = bits >> 32;
    else if constexpr (SIZE == 4) word[l] = (uint32_t)bits;
    else word[l * SIZE / 4] |= (uint32_t)bits << l * SIZE % 4 * 8;
  }
};

typedef tw_vector<float> tw_f32;
typedef tw_vector<double> tw_f64;
typedef tw_vector<int32_t> tw_i32;
typedef tw_vector<uint32_t> tw_u32;
typedef tw_vector<int64_t> tw_i64;
typedef tw_vector<uint64_t> tw_u64;
typedef tw_vector<uint16_t> tw_b16;
typedef tw_vector<uint8_t> tw_b8;
typedef tw_i32 tw_bool;

// The body of a function whose result, of type R, has `expression` in lane `l`.
#define TW_BUILD(R, expression)                \
  {                                            \
    R result = {};                             \
    TW_EACH_LANE result.set(l, expression);    \
    return result;                             \
  }

template <class E> TW_INLINE tw_vector<E> tw_splat(E value) TW_BUILD(tw_vector<E>, value)

template <class E> TW_INLINE tw_vector<E> tw_gather(const E *from, int64_t stride, tw_lanes mask)
    TW_BUILD(tw_vector<E>, mask >> l & 1 ? from[l * stride] : E(0))

template <class E> TW_INLINE void tw_scatter(E *to, int64_t stride, tw_vector<E> values, tw_lanes mask) {
  TW_EACH_LANE if (mask >> l & 1) to[l * stride] = values[l];
}

// ALIGNMENT is what the compiler has proved of the address, in bytes and up to 16.
template <int ALIGNMENT, class E> TW_INLINE tw_vector<E> tw_load(const E *from, tw_lanes mask) {
  constexpr int BYTES = tw_vector<E>::BYTES, PIECE = BYTES < ALIGNMENT ? BYTES : ALIGNMENT;
  if constexpr (PIECE >= 4) {
    if (mask == TW_ALL) {
      tw_vector<E> result;
      TW_UNROLL for (int at = 0; at < BYTES; at += PIECE)
        tw_read_words<PIECE>(result.word + at / 4, (const char *)from + at);
      return result;
    }
  }
  return tw_gather(from, 1, mask);
}

template <int ALIGNMENT, class E> TW_INLINE void tw_store(E *to, tw_vector<E> values, tw_lanes mask) {
  constexpr int BYTES = tw_vector<E>::BYTES, PIECE = BYTES < ALIGNMENT ? BYTES : ALIGNMENT;
  if constexpr (PIECE >= 4) {
    if (mask == TW_ALL) {
      TW_UNROLL for (int at = 0; at < BYTES; at += PIECE)
        tw_write_words<PIECE>((char *)to + at, values.word + at / 4);
      return;
    }
  }
  tw_scatter(to, 1, values, mask);
}

// The first or the second of each pair at `pairs`. The other one is read too, within the same aligned word.
template <int ALIGNMENT, int SECOND, class E>
TW_INLINE tw_vector<E> tw_load_pairs(const E *pairs, tw_lanes mask) {
  if (mask != TW_ALL) return tw_gather(pairs + SECOND, 2, mask);
  const tw_vector<E> half[2] = {tw_load<ALIGNMENT>(pairs, TW_ALL),
                                tw_load<ALIGNMENT>(pairs + TW_LANES, TW_ALL)};
  TW_BUILD(tw_vector<E>, half[2 * l / TW_LANES][2 * l % TW_LANES + SECOND])
}

template <int ALIGNMENT, class E>
TW_INLINE void tw_store_pairs(E *to, tw_vector<E> even, tw_vector<E> odd, tw_lanes mask) {
  if (mask != TW_ALL) return tw_scatter(to, 2, even, mask), tw_scatter(to + 1, 2, odd, mask);
  TW_UNROLL for (int first = 0; first < TW_LANES; first += TW_LANES / 2) {
    tw_vector<E> half = {};
    TW_EACH_LANE half.set(l, (l % 2 ? odd : even)[first + l / 2]);
    tw_store<ALIGNMENT>(to + 2 * first, half, TW_ALL);
  }
}

// A bool is a byte in memory; every other type is the same there as in registers.
TW_INLINE tw_bool tw_from_bytes(tw_b8 bytes) TW_BUILD(tw_bool, bytes[l] != 0)
TW_INLINE tw_b8 tw_to_bytes(tw_bool flags) TW_BUILD(tw_b8, flags[l])

#define TW_MEMORY(T, E, IN, OUT)                                                                              \
  TW_INLINE tw_##T tw_splat_##T(E x) { return IN(tw_splat(x)); }                                              \
  TW_INLINE tw_##T tw_select_##T(tw_bool c, tw_##T yes, tw_##T no) TW_BUILD(tw_##T, c[l] ? yes[l] : no[l])    \
  template <int A = 1> TW_INLINE tw_##T tw_load_##T(const E *p, tw_lanes m) { return IN(tw_load<A>(p, m)); }  \
  template <int A, int SECOND> TW_INLINE tw_##T tw_load_pairs_##T(const E *p, tw_lanes m) {                   \
    return IN((tw_load_pairs<A, SECOND>(p, m)));                                                              \
  }                                                                                                           \
  TW_INLINE tw_##T tw_load_strided_##T(const E *p, int64_t s, tw_lanes m) { return IN(tw_gather(p, s, m)); }  \
  template <int A = 1> TW_INLINE void tw_store_##T(E *p, tw_##T v, tw_lanes m) { tw_store<A>(p, OUT(v), m); } \
  template <int A> TW_INLINE void tw_store_pairs_##T(E *p, tw_##T even, tw_##T odd, tw_lanes m) {             \
    tw_store_pairs<A>(p, OUT(even), OUT(odd), m);                                                             \
  }                                                                                                           \
  TW_INLINE void tw_store_strided_##T(E *p, int64_t s, tw_##T v, tw_lanes m) { tw_scatter(p, s, OUT(v), m); } \
  TW_INLINE void tw_store_first_##T(E *p, tw_##T v) { *p = v[0]; }
TW_MEMORY(f32, float, , )
TW_MEMORY(f64, double, , )
TW_MEMORY(i32, int32_t, , )
TW_MEMORY(u32, uint32_t, , )
TW_MEMORY(i64, int64_t, , )
TW_MEMORY(u64, uint64_t, , )
TW_MEMORY(b16, uint16_t, , )
TW_MEMORY(b8, uint8_t, , )
TW_MEMORY(bool, uint8_t, tw_from_bytes, tw_to_bytes)

TW_INLINE tw_bool tw_bool_from_lanes(tw_lanes mask) TW_BUILD(tw_bool, mask >> l & 1)
TW_INLINE tw_i32 tw_iota_i32() TW_BUILD(tw_i32, l)
TW_INLINE tw_i64 tw_iota_i64() TW_BUILD(tw_i64, l)

template <class E> TW_INLINE void tw_clear(tw_vector<E> &vector) { vector = {}; }
template <class T, int COUNT> TW_INLINE void tw_clear(T (&array)[COUNT]) {
  TW_UNROLL for (int at = 0; at < COUNT; at++) tw_clear(array[at]);
}
