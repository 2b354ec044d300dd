"use strict";
// Sorts, filters and pages the groups. Only one page of rows is in the document, since there may be 100,000.
{
  const PAGE_SIZE = 200;
  const ASCENDING_FIRST = ["label", "state"];
  const STATE_CLASSES = { failed: "caution", kept_back: "caution", published: "good" };
  const { states, rows } = JSON.parse(document.getElementById("groups").textContent);
  const groups = rows.map(([label, state, rowCount, k, drift, version, reason, url]) => {
    const stateText = states[state].replace("_", " ");
    const searchText = `${label} ${stateText} ${reason}`.toLowerCase();
    return { label, state, stateText, rowCount, k, drift, version, reason, url, searchText };
  });
  const [search, range, previous, next] = ["search", "range", "previous", "next"].map((id) => document.getElementById(id));
  const headers = document.querySelectorAll("th[data-key]");
  const collator = new Intl.Collator("en", { numeric: true });
  const formatCount = (count) => count?.toLocaleString("en") ?? "";
  let sortKey = "state";
  let direction = 1;
  let matches = [];

  const compareGroups = ({ [sortKey]: a }, { [sortKey]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null); // last in both directions
    return direction * (sortKey === "label" ? collator.compare(a, b) : a - b);
  };

  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

  const createRow = (group) => {
    const name = createElement("th", { scope: "row" });
    name.append(group.url ? createElement("a", { href: group.url, textContent: group.label }) : group.label);
    const drift = group.drift === null ? "" : `${(100 * group.drift).toFixed(1)}%`;
    const texts = [formatCount(group.rowCount), formatCount(group.k), drift, formatCount(group.version), group.reason];
    const row = document.createElement("tr");
    row.append(
      name,
      createElement("td", { textContent: group.stateText, className: STATE_CLASSES[states[group.state]] ?? "muted" }),
      ...texts.map((textContent) => createElement("td", { textContent })),
    );
    return row;
  };

  const renderPage = (start) => {
    const end = Math.min(start + PAGE_SIZE, matches.length);
    document.querySelector("tbody").replaceChildren(...matches.slice(start, end).map(createRow));
    range.value = end ? `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(matches.length)}` : "No group matches.";
    previous.disabled = start === 0;
    next.disabled = end === matches.length;
    previous.onclick = () => renderPage(start - PAGE_SIZE);
    next.onclick = () => renderPage(end);
  };

  const updateList = () => {
    const query = search.value.trim().toLowerCase();
    matches = groups.filter((group) => group.searchText.includes(query)).sort(compareGroups);
    for (const header of headers) {
      const order = direction > 0 ? "ascending" : "descending";
      header.setAttribute("aria-sort", header.dataset.key === sortKey ? order : "none");
    }
    renderPage(0);
  };

  for (const header of headers) {
    header.querySelector("button").addEventListener("click", () => {
      const { key } = header.dataset;
      const firstDirection = ASCENDING_FIRST.includes(key) ? 1 : -1;
      direction = key === sortKey ? -direction : firstDirection;
      sortKey = key;
      updateList();
    });
  }
  search.addEventListener("input", updateList);
  updateList();
}
