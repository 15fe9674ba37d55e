// Links the rows of the two panes. A source row has one key; a generated row has one for each inlined call.
for (const split of document.querySelectorAll(".split")) {
  const keysOf = (row) => row.dataset.keys.split(" ").filter(Boolean);
  const panes = [...split.querySelectorAll(".pane")];

  function counterparts(row) {
    const keys = keysOf(row);
    const other = panes.find((pane) => !pane.contains(row));
    return keys.length ? [...other.querySelectorAll(keys.map((key) => `[data-keys~="${key}"]`).join())] : [];
  }

  function mark(row, name) {
    for (const old of split.querySelectorAll(`.${name}`)) old.classList.remove(name);
    const others = row ? counterparts(row) : [];
    for (const each of others.length ? [row, ...others] : []) each.classList.add(name);
    return others;
  }

  split.addEventListener("mouseover", (event) => mark(event.target.closest(".row"), "pointed"));
  split.addEventListener("mouseleave", () => mark(null, "pointed"));
  split.addEventListener("click", (event) => {
    const row = event.target.closest(".row");
    const others = mark(row, "chosen");
    const target = others.find((other) => keysOf(other).at(-1) === keysOf(row).at(-1)) ?? others[0];
    if (target) {
      const pane = target.closest(".pane");
      pane.scrollTop += target.getBoundingClientRect().top - pane.getBoundingClientRect().top - pane.clientHeight / 4;
    }
  });
}
