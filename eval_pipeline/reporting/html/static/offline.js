// Filters the elements with a data-kind by the controls #kind, #segment and #search, if present.
const [kind, segment, search] = ["kind", "segment", "search"].map((id) => document.getElementById(id));
const cards = [...document.querySelectorAll("[data-kind]")].map((card) => [card, card.textContent.toLowerCase()]);

function filterCards() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const [card, text] of cards) {
    card.hidden = !(
      [card.dataset.kind, ""].includes(kind.value) &&
      [card.dataset.segment, ""].includes(segment.value) &&
      words.every((word) => text.includes(word))
    );
  }
  document.getElementById("showing").textContent = cards.filter(([card]) => !card.hidden).length;
}

if (search) {
  for (const control of [kind, segment, search]) control.addEventListener("input", filterCards);
  addEventListener("pageshow", filterCards);
}
