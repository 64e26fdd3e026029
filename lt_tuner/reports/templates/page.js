// Sorts and filters each card's problems. The page is complete without it.
"use strict";

const FIRST_ROWS = 50;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

function enhance(section) {
  const [filter, kind, tally, list, showAll] = ["input", "select", "output", ".rows", ".show-all"].map(
    (selector) => section.querySelector(selector),
  );
  const headings = [...section.querySelectorAll(".headings button")];
  const rows = [...list.children].map((element) => {
    const cells = [...element.firstElementChild.children];
    const values = cells.map((cell) => Number(cell.dataset.value));
    return { element, values, text: cells[0].textContent.toLowerCase() };
  });
  let limit = FIRST_ROWS;

  function show() {
    const words = filter.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const { element, text } of rows) {
      const ofKind = !kind.value || element.classList.contains(kind.value);
      element.hidden = !(ofKind && words.every((word) => text.includes(word)) && ++matches <= limit);
    }
    tally.value = `${Math.min(matches, limit)} of ${rows.length} shown`;
    showAll.textContent = `Show all ${matches}`;
    showAll.hidden = matches <= limit;
  }

  function sort(heading, column) {
    const sign = -Number(heading.dataset.sign ?? (column ? 1 : -1));
    headings.forEach((each) => delete each.dataset.sign);
    heading.dataset.sign = sign;
    rows.sort((a, b) => {
      if (!column) return sign * naturally(a.text, b.text);
      const [x, y] = [a.values[column], b.values[column]];
      return isNaN(x) - isNaN(y) || sign * (x - y) || 0; // rows with no figure stay last
    });
    list.append(...rows.map((row) => row.element));
    show();
  }

  function reveal(hash) {
    const element = document.getElementById(hash.slice(1));
    if (element?.parentElement !== list) return;
    if (element.hidden) {
      filter.value = kind.value = "";
      limit = Infinity;
      show();
    }
    element.open = true;
    element.scrollIntoView();
  }

  headings.forEach((heading, column) => {
    heading.disabled = false;
    heading.addEventListener("click", () => sort(heading, column));
  });
  filter.addEventListener("input", show);
  kind.addEventListener("change", show);
  showAll.addEventListener("click", () => {
    limit = Infinity;
    show();
  });
  document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
  section.querySelector(".controls").hidden = rows.length < 2;
  show();
  reveal(location.hash);
}

document.querySelectorAll(".problems").forEach(enhance);
