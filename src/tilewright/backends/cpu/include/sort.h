// The stable order of unsigned keys. A template over the key TW_E; the scratch holds two items per key.

typedef struct __attribute__((packed, aligned(4))) { TW_E key; int64_t position; } TW_OWN(tw_item);
#define TW_ITEM TW_OWN(tw_item)

// Up to this many items, comparing every pair is faster than counting digits.
#define TW_FEW_ITEMS (24 * TW_LANES)

// An item's place is the number of those that go before it.
TW_INLINE void TW_OWN(tw_sort_by_rank)(int64_t n, const TW_ITEM *items, TW_ITEM *sorted) {
  TW_E keys[TW_FEW_ITEMS];
  for (int64_t i = 0; i < n; i++) keys[i] = items[i].key;
  for (int64_t first = 0; first < n; first += TW_LANES) {
    const int64_t last = tw_min(first + TW_LANES, n);
    const TW_OWN(tw) own = TW_OWN(tw_load)(keys + first, tw_first_lanes(n - first));
    tw_i32 rank = tw_splat_i32(first);
    TW_UNROLL_SOME for (int64_t i = 0; i < first; i++)
      rank += TW_OWN(tw_less)(own, TW_OWN(tw_splat)(keys[i]));
    for (int64_t i = first; i < last; i++)
      rank -= TW_OWN(tw_equal)(own, TW_OWN(tw_splat)(keys[i])) & (tw_iota_i32() > (int32_t)(i - first));
    TW_UNROLL_SOME for (int64_t i = first; i < n; i++)
      rank -= TW_OWN(tw_less)(TW_OWN(tw_splat)(keys[i]), own);
    for (int64_t i = first; i < last; i++) sorted[rank[i - first]] = items[i];
  }
}

// Returns whichever of the two arrays holds the result.
TW_OUTLINE TW_ITEM *TW_OWN(tw_sort_items)(int64_t n, TW_ITEM *items, TW_ITEM *spare) {
  if (n <= TW_FEW_ITEMS) {
    TW_OWN(tw_sort_by_rank)(n, items, spare);
    return spare;
  }
  int64_t places[sizeof(TW_E)][256] = {{0}};
  for (int64_t i = 0; i < n; i++) {
    const TW_E key = items[i].key;
    _Pragma("GCC unroll 8") for (unsigned byte = 0; byte < sizeof key; byte++)
      places[byte][key >> 8 * byte & 255]++;
  }
  for (unsigned byte = 0; byte < sizeof(TW_E); byte++) {
    int64_t *place = places[byte];
    if (place[items->key >> 8 * byte & 255] == n) continue;
    for (int64_t digit = 0, before = 0; digit < 256; digit++) {
      const int64_t count = place[digit];
      place[digit] = before, before += count;
    }
    for (int64_t i = 0; i < n; i++) spare[place[items[i].key >> 8 * byte & 255]++] = items[i];
    TW_ITEM *sorted = spare;
    spare = items, items = sorted;
  }
  return items;
}

// Collects the keys that beat the best `count` so far, and sorts whenever it holds `most`. At least
// `count` new keys pay for each sort, so that the time is linear for any input.
TW_OUTLINE void TW_OWN(tw_sort)(int64_t rows, int64_t n, int64_t count, const TW_E *keys, int64_t keys_row,
                                int64_t keys_step, int64_t *out, int64_t out_row, int64_t out_step,
                                void *scratch) {
  const int64_t most = tw_min(n, tw_min(8 * count, 2 * count + 16));
  for (; rows > 0 && count > 0; rows--, keys += keys_row, out += out_row) {
    TW_ITEM *items = scratch, *spare = items + most;
    int64_t next = 0;
    for (; next < most; next++) items[next] = (TW_ITEM){keys[next * keys_step], next};
    for (int64_t held = most; held > count || next == most;) {
      if (TW_OWN(tw_sort_items)(held, items, spare) == spare) {
        TW_ITEM *sorted = spare;
        spare = items, items = sorted;
      }
      if (next == n) break;
      const TW_E bar = items[count - 1].key;
      for (held = count; next < n && held < most;) {
        for (; keys_step == 1 && next + TW_LANES <= n; next += TW_LANES)
          if (TW_ANY(TW_OWN(tw_less)(TW_OWN(tw_load)(keys + next, TW_ALL), TW_OWN(tw_splat)(bar)))) break;
        for (const int64_t last = tw_min(n, next + tw_min(TW_LANES, most - held)); next < last; next++) {
          const TW_E key = keys[next * keys_step];
          items[held] = (TW_ITEM){key, next};
          held += key < bar;
        }
      }
    }
    for (int64_t i = 0; i < count; i++) out[i * out_step] = items[i].position;
  }
}
