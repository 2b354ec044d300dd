"use strict";
// Searches and sorts the table of clusters.
const list = document.querySelector(".list");
const tableBody = list.querySelector("tbody");
const tableRows = [...tableBody.rows];
const searchInput = list.querySelector("input");

// "digit = 2", "digit: 2" and the adjacent cells "digit" and "2" are the same text.
const normalizeText = (text) => text.toLowerCase().replace(/[\s=:]+/g, " ").trim();

function readCellText(element) {
  const copy = element.cloneNode(true);
  for (const child of copy.querySelectorAll("td, th, li, p, blockquote")) child.append(" ");
  return copy.textContent;
}

const searchTexts = new Map(
  tableRows.map((row) => {
    const card = document.getElementById(`cluster-${row.cells[0].dataset.v}`);
    return [row, normalizeText([readCellText(row), row.dataset.terms, card ? readCellText(card) : ""].join(" | "))];
  }),
);

// A number matches only as a whole, so that 7 finds neither 17 nor 7.5.
function buildPattern(query) {
  const escaped = query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp((/^\d/.test(query) ? "(?<!\\d[.,]?)" : "") + escaped + (/\d$/.test(query) ? "(?![.,]?\\d)" : ""));
}

// True if the query is the row's id, its name or its title.
function isExactMatch(row, query) {
  const id = row.cells[0].dataset.v;
  const title = normalizeText(row.cells[0].textContent);
  return [id, `cluster ${id}`].includes(query) || [query, `${id} · ${query}`].includes(title);
}

function showMatchingRows() {
  const query = normalizeText(searchInput.value);
  const pattern = buildPattern(query);
  const exactRows = tableRows.filter((row) => isExactMatch(row, query));
  for (const row of tableRows) row.hidden = !exactRows.includes(row) && !pattern.test(searchTexts.get(row));
  tableBody.append(...tableRows);
  tableBody.prepend(...exactRows);
  list.querySelector("output").value = tableRows.filter((row) => !row.hidden).length.toLocaleString("en");
}

const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

// A cell without a value comes last in both directions.
function compareCells(left, right, sign) {
  if (!("v" in left.dataset)) return sign * compareText(left.textContent, right.textContent);
  return isNaN(left.dataset.v) - isNaN(right.dataset.v) || sign * (left.dataset.v - right.dataset.v) || 0;
}

searchInput.addEventListener("input", showMatchingRows);
for (const header of list.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    tableRows.sort((left, right) => compareCells(left.cells[header.cellIndex], right.cells[header.cellIndex], sign));
    showMatchingRows();
  });
}
