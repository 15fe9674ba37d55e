// Adds to one element, atomically if it is `shared`, and returns what was there. Narrow floats are bits.

#define TW_ADD_AT(T, E, SUM)                                                                          \
  TW_INLINE E tw_add_at_##T(E *place, E more, int shared) {                                           \
    E old = *place, sum;                                                                              \
    if (!shared) return *place = SUM(T, old, more), old;                                              \
    do sum = SUM(T, old, more);                                                                       \
    while (!__atomic_compare_exchange(place, &old, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));     \
    return old;                                                                                       \
  }
#define TW_PLAIN_SUM(T, a, b) (a + b)
#define TW_NARROW_SUM(T, a, b) \
  tw_f32_to_##T(tw_##T##_to_f32(tw_splat_b16(a)) + tw_##T##_to_f32(tw_splat_b16(b)))[0]

TW_ADD_AT(f32, float, TW_PLAIN_SUM)
TW_ADD_AT(f64, double, TW_PLAIN_SUM)
TW_ADD_AT(i32, int32_t, TW_PLAIN_SUM)
TW_ADD_AT(u32, uint32_t, TW_PLAIN_SUM)
TW_ADD_AT(i64, int64_t, TW_PLAIN_SUM)
TW_ADD_AT(u64, uint64_t, TW_PLAIN_SUM)
TW_ADD_AT(f16, uint16_t, TW_NARROW_SUM)
TW_ADD_AT(bf16, uint16_t, TW_NARROW_SUM)
