"use strict";
// Filters, sorts and pages the gallery. Without this script the page shows every card.
const PAGE = 24;
const byId = (id) => document.getElementById(id);
const filters = ["kind", "mutator", "trigger"].map(byId);
const [kind, order, shown, list, more] = ["kind", "order", "shown", "cards", "more"].map(byId);
const cards = [...list.children];
let most = PAGE;

function show() {
  const fits = (card) =>
    filters.every((choice) => !choice.value || card.dataset[choice.id] === choice.value);
  const fitting = cards.filter(fits);
  fitting.sort((a, b) => order.value * (a.dataset.distance - b.dataset.distance));
  list.replaceChildren(...fitting.slice(0, most));
  shown.textContent = `${list.children.length} of ${fitting.length} shown`;
  more.hidden = fitting.length <= most;
}

function showFirst() {
  most = PAGE;
  show();
}

for (const choice of [...filters, order]) choice.addEventListener("change", showFirst);
more.addEventListener("click", () => {
  most *= 3;
  show();
});
// A click on a cell of the heat map shows the cards of that class pair or kind, if there are any.
const kinds = new Set(cards.map((card) => card.dataset.kind));
for (const cell of document.querySelectorAll(".heat [data-kind]")) {
  if (!kinds.has(cell.dataset.kind)) continue;
  cell.classList.add("leads");
  cell.addEventListener("click", () => {
    for (const choice of filters) choice.value = "";
    kind.value = cell.dataset.kind;
    showFirst();
    byId("gallery").scrollIntoView();
  });
}
show();
