// Asynchronous copies from global to shared memory. A thread can wait only for its own.

#define TW_COPY(sizes, ...)                                                                        \
  const uint32_t place = __cvta_generic_to_shared(to);                                             \
  const uint64_t source = __cvta_generic_to_global(from);                                          \
  if constexpr (BYTES == 16)                                                                       \
    asm volatile("cp.async.cg.shared.global [%0], [%1], " sizes ::"r"(place), "l"(source), __VA_ARGS__ : "memory"); \
  else                                                                                             \
    asm volatile("cp.async.ca.shared.global [%0], [%1], " sizes ::"r"(place), "l"(source), __VA_ARGS__ : "memory")

template <int BYTES> TW_INLINE void tw_start_copy(void *to, const void *from) { TW_COPY("%2;", "n"(BYTES)); }
// With zeros after the first `filled` bytes.
template <int BYTES> TW_INLINE void tw_start_copy(void *to, const void *from, uint32_t filled) {
  TW_COPY("%2, %3;", "n"(BYTES), "r"(filled));
}

TW_INLINE void tw_wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Closes a group of copies, which may be empty, and waits for all groups but the latest few.
TW_INLINE void tw_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST> TW_INLINE void tw_wait_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}
