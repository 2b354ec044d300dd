"use strict";
const charts = JSON.parse(document.getElementById("charts").textContent);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

function buildTheme() {
  const style = getComputedStyle(document.documentElement);
  const [text, muted, line, panel] = ["text", "muted", "line", "panel"].map((name) => style.getPropertyValue(`--${name}`));
  const axis = { gridcolor: line, linecolor: line, zeroline: false, color: muted, title: { font: { size: 12 } } };
  const planarAxis = { ...axis, automargin: true, ticklabelstandoff: 6, title: { ...axis.title, standoff: 8 } };
  return {
    layout: {
      font: { family: style.fontFamily, size: 12, color: text },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 8, r: 12, t: 8, b: 8 },
      showlegend: false,
      hovermode: "closest",
      hoverlabel: { bgcolor: panel, bordercolor: muted, font: { color: text }, namelength: -1 },
      xaxis: planarAxis,
      yaxis: planarAxis,
      scene: { xaxis: axis, yaxis: axis, zaxis: axis },
    },
  };
}

function drawChart(element) {
  const { data, layout } = charts[element.dataset.chart];
  const config = { displayModeBar: false, scrollZoom: false, typesetMath: false };
  // Plotly writes the ranges that it fitted into the layout, and they would not suit another width.
  const sizedLayout = { ...structuredClone(layout), width: element.offsetWidth, template: buildTheme(), uirevision: 1 };
  return Plotly.react(element, data, sizedLayout, config);
}

// A hidden chart has no size to be drawn at.
const drawVisibleCharts = (root) => queryAll(".chart", root).filter((element) => element.offsetWidth).forEach(drawChart);
drawVisibleCharts();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawVisibleCharts());
addEventListener("resize", () => drawVisibleCharts());

// Plotly cancels a touch in order to zoom, which would keep the page from scrolling. A tap still shows a dot's label.
for (const element of queryAll(".chart")) {
  for (const name of ["touchstart", "touchmove", "touchend"]) {
    element.addEventListener(name, (event) => event.stopPropagation(), { capture: true, passive: true });
  }
}

// Paper has no scroll bars and no buttons, so each card is shown and each wide table is scaled to fit.
let closedSections = [];
addEventListener("beforeprint", () => {
  document.documentElement.classList.add("printing");
  closedSections = queryAll(".more:not([open])");
  for (const section of closedSections) section.open = true;
  for (const table of queryAll(".scroll > table")) table.style.zoom = table.parentElement.clientWidth / table.offsetWidth;
  drawVisibleCharts();
});
addEventListener("afterprint", () => {
  document.documentElement.classList.remove("printing");
  for (const section of closedSections) section.open = false;
  for (const table of queryAll(".scroll > table")) table.style.zoom = "";
  drawVisibleCharts();
});

function setPressed(button, pressed) {
  for (const sibling of button.parentElement.children) sibling.setAttribute("aria-pressed", pressed && sibling === button);
}

for (const button of queryAll("[data-view]")) {
  button.addEventListener("click", () => {
    setPressed(button, true);
    const views = button.closest(".views");
    for (const element of queryAll(".chart", views)) element.parentElement.hidden = element.dataset.chart !== button.dataset.view;
    drawVisibleCharts(views);
  });
}

for (const button of queryAll("[data-cluster]")) {
  button.addEventListener("click", () => {
    const isIsolated = button.getAttribute("aria-pressed") === "false";
    setPressed(button, isIsolated);
    const panel = button.closest(".panel");
    for (const element of queryAll(".chart", panel)) {
      const chart = charts[element.dataset.chart];
      const getOpacity = (trace) => (isIsolated && trace.meta.cluster !== Number(button.dataset.cluster) ? 0.07 : 1);
      chart.data = chart.data.map((trace) => ({ ...trace, opacity: getOpacity(trace) }));
    }
    drawVisibleCharts(panel);
  });
}

for (const link of queryAll(".shares a, .list a")) {
  link.addEventListener("click", () => document.querySelector(link.hash).closest(".more")?.setAttribute("open", ""));
}

document.querySelector(".switch select")?.addEventListener("change", (event) => location.replace(event.target.value));

// Not navigator.clipboard, which an Airflow on plain HTTP does not have.
document.getElementById("copy").addEventListener("click", ({ target }) => {
  getSelection().selectAllChildren(target.nextElementSibling);
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
});
