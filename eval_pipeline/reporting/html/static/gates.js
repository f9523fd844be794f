// Replaces each [data-gate] link's text with the gate's decision on its commit, once it is visible.
// A decision takes several queries, so the page does not wait for them.
const badges = new Map();
let pending = Promise.resolve();

async function fetchBadge(url) {
  const response = await fetch(url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return page.querySelector("#decision .badge");
}

async function showDecision(link) {
  if (!badges.has(link.href)) badges.set(link.href, await fetchBadge(link.href));
  const badge = badges.get(link.href);
  if (badge) link.replaceChildren(badge.cloneNode(true));
}

const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    // A link whose request fails stays a link to the decision's page.
    pending = pending.then(() => showDecision(target)).catch(() => {});
  }
}, { rootMargin: "800px" });
for (const link of document.querySelectorAll("[data-gate]")) observer.observe(link);
