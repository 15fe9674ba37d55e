// Adds to one element and returns what was there. Narrow floats are bits.
// Other threads of the block can name the element even if no other tile can, so `shared` changes nothing.

template <class Bits, class Sum> TW_INLINE Bits tw_add_by_replacing(Bits *place, Sum sum) {
  for (Bits old = *(volatile Bits *)place;;) {
    const Bits wanted = sum(old);
    if (wanted == old) return old;
    const Bits found = tw_atomic_replace(place, old, wanted);
    if (found == old) return old;
    old = found;
  }
}

// The instruction flushes subnormals. From 2^-100 up, `more` absorbs one, and no sum with it can be one.
TW_INLINE float tw_add_at_f32(float *place, float more, int) {
  if (!(fabsf(more) < 0x1p-100f)) return tw_atomic_add(place, more);
  const auto sum = [=](uint32_t old) { return tw_bits_of(tw_float_of(old) + more); };
  return tw_float_of(tw_add_by_replacing((uint32_t *)place, sum));
}

#define TW_ADD_AT(T, E, W) \
  TW_INLINE E tw_add_at_##T(E *place, E more, int) { return tw_atomic_add((W *)place, (W)more); }
TW_ADD_AT(f64, double, double)
TW_ADD_AT(i32, int32_t, uint32_t)
TW_ADD_AT(u32, uint32_t, uint32_t)
TW_ADD_AT(i64, int64_t, uint64_t)
TW_ADD_AT(u64, uint64_t, uint64_t)

TW_INLINE uint16_t tw_add_at_f16(uint16_t *place, uint16_t more, int) {
  return tw_atomic_add_f16(place, more);
}
TW_INLINE uint16_t tw_add_at_bf16(uint16_t *place, uint16_t more, int) {
#ifdef TW_ADDS_BF16
  return tw_atomic_add_bf16(place, more);
#else
  return tw_add_by_replacing(place, [=](uint16_t old) {
    return (uint16_t)tw_pack_bf16(tw_float_of((uint32_t)old << 16) + tw_float_of((uint32_t)more << 16), 0);
  });
#endif
}
