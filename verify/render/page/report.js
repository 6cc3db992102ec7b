"use strict";

// A result is a tbody: its row, a template of its details, and those details while it is open.

function setOpen(result, open) {
  result.querySelector(".details")?.remove();
  if (open) result.append(result.querySelector("template").content.cloneNode(true));
  result.querySelector(".name button").setAttribute("aria-expanded", open);
}

function sortKey(cell) {
  const key = cell.dataset.key;
  if (key === undefined) return cell.textContent.trim() || null;
  if (key === "") return null;
  return Number.isNaN(Number(key)) ? Infinity : Number(key);
}

function sortBy(heading) {
  const table = heading.closest("table");
  // Largest errors first, but names from A.
  const order = heading.getAttribute("aria-sort");
  const ascending = order ? order === "descending" : !heading.matches(".number");
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const keyed = [...table.tBodies].map((result) => [sortKey(result.rows[0].cells[heading.cellIndex]), result]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    const difference = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a > b) - (a < b);
    return ascending ? difference : -difference;
  });
  table.append(...keyed.map(([, result]) => result));
}

function applyFilters(section) {
  const terms = section.querySelector("input").value.toLowerCase().split(/\s+/);
  const dtype = section.querySelector("select")?.value;
  const verdicts = [...section.querySelectorAll(".chip[aria-pressed=true]")].map((chip) => chip.value);
  const results = [...section.querySelector("table").tBodies];
  for (const result of results) {
    const { name, verdict, dtypes } = result.dataset;
    result.hidden = !(
      terms.every((term) => name.toLowerCase().includes(term) || term === verdict) &&
      (!dtype || dtypes.split(" ").includes(dtype)) &&
      (!verdicts.length || verdicts.includes(verdict))
    );
  }
  const shown = results.filter((result) => !result.hidden).length;
  section.querySelector("output").value = shown < results.length ? `${shown} of ${results.length} shown` : "";
}

// The address names the open result, so that a link can point at it.
const linkTo = (result) => `#${encodeURIComponent(result.dataset.name)}`;

function openLinked() {
  const result = [...document.querySelectorAll("[data-name]")].find((each) => linkTo(each) === location.hash);
  if (!result) return;
  result.hidden = false;
  setOpen(result, true);
  result.scrollIntoView();
}

const CLICKS = {
  "thead th": sortBy,
  ".row": (row) => {
    const open = !row.parentNode.querySelector(".details");
    setOpen(row.parentNode, open);
    history.replaceState(null, "", open ? linkTo(row.parentNode) : "#");
  },
  ".chip": (chip) => {
    chip.setAttribute("aria-pressed", chip.getAttribute("aria-pressed") !== "true");
    applyFilters(chip.closest("section"));
  },
  ".command button": (button) => {
    getSelection().selectAllChildren(button.previousElementSibling);
    // Where the browser withholds the clipboard, the command is left selected.
    navigator.clipboard?.writeText(button.previousElementSibling.textContent).then(
      () => {
        button.textContent = "Copied";
        setTimeout(() => (button.textContent = "Copy"), 1500);
      },
      () => {},
    );
  },
};

addEventListener("click", (event) => {
  for (const [selector, act] of Object.entries(CLICKS)) {
    const element = event.target.closest(selector);
    if (element) act(element);
  }
});
addEventListener("input", (event) => applyFilters(event.target.closest("section")));
addEventListener("hashchange", openLinked);
openLinked();
