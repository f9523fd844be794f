// Progressive enhancement for the app's pages. Everything but the charts works without it.
const REFRESH_INTERVAL_MS = 2000;

async function drawCharts() {
  // A chart in a closed <details> has no width yet, so it is drawn when that opens.
  const elements = [...document.querySelectorAll("[data-chart]:not(.drawn)")].filter((each) => each.checkVisibility());
  if (!elements.length) return;
  for (const element of elements) element.classList.add("drawn");
  await import("/vega.js");
  // `ast` selects the expression interpreter, because the content security policy forbids eval.
  const options = { ast: true, renderer: "svg", actions: false, defaultStyle: false, tooltip: { disableDefaultStyle: true } };
  await Promise.all(elements.map((element) => vegaEmbed(element, JSON.parse(element.dataset.chart), options)));
}

// While the page has a [data-refresh] element, reload its content unless the reader is using it.
async function refreshContent() {
  if (!document.querySelector("[data-refresh]")) return;
  setTimeout(async () => {
    try {
      const response = document.hidden ? null : await fetch(location.href);
      if (response?.ok) replaceContent(await response.text());
    } finally {
      refreshContent();
    }
  }, REFRESH_INTERVAL_MS);
}

function replaceContent(html) {
  const main = document.querySelector("main");
  if (main.querySelector("input:focus, select:focus") || !getSelection().isCollapsed) return;
  const updated = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  for (const { id, open } of main.querySelectorAll("details[id]")) {
    updated.querySelector(`#${CSS.escape(id)}`)?.toggleAttribute("open", open);
  }
  main.replaceWith(updated);
  drawCharts();
}

addEventListener("change", ({ target }) => {
  if (target.matches("form[data-autosubmit] select")) target.form.requestSubmit();
});

// Keeps empty filters out of the address.
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches("[data-autosubmit]")) return;
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

// A key press clicks the element whose data-key names that key, or focuses it if it is an input.
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  const element = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!element) return;
  event.preventDefault();
  if (element.matches("input, textarea")) element.focus();
  else if (!event.repeat) element.click();
});

// Enter and Escape leave a text field of the review form, so that the keys above work again.
addEventListener("keydown", ({ key, target, isComposing }) => {
  if (["Enter", "Escape"].includes(key) && !isComposing && target.matches(".review-form input")) target.blur();
});

addEventListener("toggle", drawCharts, true);
drawCharts();
refreshContent();
