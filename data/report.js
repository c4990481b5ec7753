// The script of report.html, which defines `timeline` and `events`. Times are wall-clock milliseconds since 1970.
// No user text is passed to plotly, which would interpret markup in it.
const BLUE = "#0072b2";
const GRAY = "#404040";
const EVENT_FILL = "#f7dfcc";
const SOURCE_COLORS = {detector: "#d55e00", rules: "#007a59", data: GRAY};
const PLOT_CONFIG = {responsive: true, displayModeBar: false, showTips: false};
const PLOT_MARGIN = {l: 48, r: 8, t: 4, b: 40};
const MARKER_ROW_COUNT = 4;
const MARKER_ROW_HEIGHT = 27;  // pixels
const MIN_ZOOM_ROWS = 4;
const EVENT_ZOOM_ROWS = 100;

const timelinePlot = document.getElementById("timeline");
const markerStrip = document.getElementById("markers");
const eventTable = document.getElementById("event-table");
const filterForm = document.getElementById("filters");
const eventsById = new Map(events.map(event => [String(event.id), event]));
let filteredEvents = events;
let markerGroup = null;  // the events of a "+n" marker, while the table is limited to them
let selectedEvent = null;

// Without a zone suffix, plotly shows the files' wall-clock time in every browser.
const formatTime = milliseconds => new Date(milliseconds).toISOString().slice(0, -1);
const parseTime = text => Date.parse(`${text.replace(" ", "T")}${text.length > 10 ? "Z" : ""}`.replace(/T(\d\d)Z/, "T$1:00Z"));
const getEventElement = event => document.getElementById(`event-${event.id}`);
const getSourceColor = event => SOURCE_COLORS[event.source.split(" ")[0]];
const overlaps = (event, [start, end]) => event.end >= start && event.start <= end;

// Plots

/** Return the times `x` and the `lines` that `encode_trace` encoded, with null for a missing value. */
function decodeTrace({start, offsets, base, values}) {
  const floats = new Float32Array(Uint8Array.from(atob(values), character => character.charCodeAt(0)).buffer);
  const numbers = Array.from(floats, value => Number.isNaN(value) ? null : base + value);
  const lines = [0, 1, 2, 3].map(index => numbers.slice(index * offsets.length, (index + 1) * offsets.length));
  return {x: offsets.map(seconds => formatTime(start + 1000 * seconds)), lines};
}

function makeRectangle([start, end], color, lineWidth) {
  return {type: "rect", x0: formatTime(start), x1: formatTime(end), yref: "paper", y0: 0, y1: 1,
    fillcolor: color, line: {color, width: lineWidth}, layer: "between"};
}

/** Return one filled trace for `polygons`, each of which is an array of [x, y] points. */
function makeArea(polygons, color, style) {
  const points = polygons.flatMap(polygon => [...polygon, polygon[0], [null, null]]);
  return {x: points.map(point => point[0]), y: points.map(point => point[1]), mode: "lines", fill: "toself",
    fillcolor: color, line: {color, width: 0.5}, hoverinfo: "skip", ...style};
}

/** Return a polygon for each run of points at which both `low` and `high` are known. */
function makeBandPolygons(x, low, high) {
  const runs = [[]];
  x.forEach((_, index) => low[index] === null || high[index] === null ? runs.push([]) : runs.at(-1).push(index));
  return runs.filter(run => run.length).map(run => [
    ...run.map(index => [x[index], low[index]]), ...run.reverse().map(index => [x[index], high[index]])]);
}

function plotTrace(container, trace, {span, limits, axisBreaks}) {
  const {x, lines: [readings, expected, low, high]} = decodeTrace(trace);
  const omittedDuration = axisBreaks.reduce((sum, gap) => sum + gap[2] - gap[1], 0);
  const padding = (limits[1] - limits[0] - omittedDuration) / 100 || timeline.step;
  Plotly.newPlot(container, [
    makeArea(makeBandPolygons(x, low, high), "rgba(0, 114, 178, 0.15)", {name: "normal band"}),
    {x, y: expected, name: "expected", mode: "lines", line: {color: BLUE, width: 1.5, dash: "4px,2px"}},
    {x, y: readings, name: "reading", mode: "lines+markers", line: {color: GRAY, width: 1}, marker: {size: 3.5}},
  ], {
    margin: PLOT_MARGIN, showlegend: false, hovermode: "x unified",
    xaxis: {type: "date", range: [limits[0] - padding, limits[1] + padding].map(formatTime), tickangle: 0,
      rangebreaks: axisBreaks.map(gap => ({bounds: gap.slice(1, 3).map(formatTime)})),
      hoverformat: "%Y-%m-%d %H:%M:%S", ...(axisBreaks.length && chooseTicks(container, limits, axisBreaks, omittedDuration))},
    yaxis: {zeroline: false, hoverformat: ".7~g", automargin: true},
    shapes: [makeRectangle(span, EVENT_FILL, 4), ...axisBreaks.map(gap => makeRectangle([gap[0], gap[3]], "#e4e4e4", 0))],
  }, PLOT_CONFIG);
}

/** Return evenly spaced ticks for a broken axis, on which plotly's own ticks overlap or vanish. */
function chooseTicks(container, [start, end], axisBreaks, omittedDuration) {
  const tickCount = Math.max(2, Math.floor(container.clientWidth / 110));
  const tickvals = Array.from({length: tickCount}, (_, index) => {
    let time = start + (index + 0.5) / tickCount * (end - start - omittedDuration);
    for (const gap of axisBreaks) if (time >= gap[1]) time += gap[2] - gap[1];
    return formatTime(time);
  });
  return {tickvals, tickformat: `${timeline.step < 60_000 ? "%H:%M:%S" : "%H:%M"}<br>%Y-%m-%d`};
}

// The timeline

const getTimelineRange = () => timelinePlot.layout.xaxis.range.map(parseTime);

function setTimelineRange(center, duration) {
  const [first, last] = timeline.limits;
  const clippedDuration = Math.min(Math.max(duration, MIN_ZOOM_ROWS * timeline.step), last - first);
  const start = Math.min(Math.max(center - clippedDuration / 2, first), last - clippedDuration);
  const range = [start - timeline.step / 2, start + clippedDuration + timeline.step / 2];
  Plotly.relayout(timelinePlot, {"xaxis.range": range.map(formatTime)});
}

function plotTimeline() {
  const periods = timeline.periods.map(({kind, style: [color, height], spans}) => {
    const getCorners = ([start, end]) => [[start, 1 - height], [start, 1], [end, 1], [end, 1 - height]];
    return makeArea(spans.map(span => getCorners(span.map(formatTime))), color, {name: kind});
  });
  const [score, threshold] = [timeline.score, timeline.threshold].map(decodeTrace);
  const line = {mode: "lines", yaxis: "y2", hoverinfo: "skip"};
  const scale = timeline.logRange && {type: "log", tickmode: "linear", dtick: 1, range: timeline.logRange.map(Math.log10)};
  const [first, last] = timeline.limits;
  Plotly.newPlot(timelinePlot, [
    ...periods,
    {...line, name: "score", x: score.x, y: score.lines[0], line: {color: BLUE, width: 1}},
    {...line, name: "threshold", x: threshold.x, y: threshold.lines[0], line: {color: GRAY, width: 1.5, dash: "dash"}},
    {name: "peaks", mode: "markers", yaxis: "y2", marker: {color: SOURCE_COLORS.detector, size: 7},
      hovertemplate: "event %{customdata}<br>%{x}<extra></extra>"},
  ], {
    margin: PLOT_MARGIN, showlegend: false, hovermode: "closest",
    xaxis: {type: "date", range: [first - timeline.step, last + timeline.step].map(formatTime), tickangle: 0},
    yaxis: {range: [0, 1], visible: false, fixedrange: true},
    yaxis2: {overlaying: "y", tickmode: "auto", title: {text: "anomaly score", standoff: 4}, fixedrange: true, ...scale},
  }, {...PLOT_CONFIG, doubleClick: "reset"});
  timelinePlot.on("plotly_click", click => showInTable(eventsById.get(String(click.points[0].customdata))));
  timelinePlot.on("plotly_relayout", change => "shapes" in change || placeMarkers());
  new ResizeObserver(placeMarkers).observe(timelinePlot);
}

function plotPeaks() {
  const peaks = filteredEvents.filter(event => event.peakScore !== null && event.peak >= timeline.limits[0]);
  const getColumn = getValue => [peaks.map(getValue)];
  Plotly.restyle(timelinePlot, {x: getColumn(event => formatTime(event.peak)), y: getColumn(event => event.peakScore),
    customdata: getColumn(event => event.id)}, timelinePlot.data.length - 1);
}

function highlightEvent(event) {
  Plotly.relayout(timelinePlot, {shapes: event ? [makeRectangle([event.start, event.end], "rgba(213, 94, 0, 0.35)", 3)] : []});
}

function makeEventMarker(event) {
  const marker = Object.assign(document.createElement("a"), {href: `#event-${event.id}`, textContent: event.id});
  marker.title = `Event ${event.id}, ${event.source}: ${event.sensors.join(", ")}`;
  marker.style.setProperty("--color", getSourceColor(event));
  marker.classList.toggle("selected", event === selectedEvent);
  marker.onmouseenter = () => highlightEvent(event);
  marker.onmouseleave = () => highlightEvent(selectedEvent);
  return marker;
}

function makeGroupMarker(group, hiddenCount) {
  const marker = Object.assign(document.createElement("button"), {textContent: `+${hiddenCount}`});
  marker.title = `List these ${group.length} events`;
  marker.onclick = () => {
    markerGroup = new Set(group);
    applyFilters();
    filterForm.scrollIntoView();
  };
  return marker;
}

/** Stack the numbers of the visible events in columns below the time axis, the strongest on top. */
function placeMarkers() {
  const [start, end] = getTimelineRange();
  const width = timelinePlot.clientWidth - PLOT_MARGIN.l - PLOT_MARGIN.r;
  const digitCount = Math.max(3, ...events.map(event => String(event.id).length));
  const columnCount = Math.max(1, Math.floor(width / (8 * digitCount + 8)));
  const columnWidth = width / columnCount;
  const getColumnIndex = event => {
    const time = Math.max(start, Math.min(event.peak, end));
    return Math.min(Math.floor((time - start) / (end - start) * columnCount), columnCount - 1);
  };
  const visibleEvents = filteredEvents.filter(event => overlaps(event, [start, end]));
  visibleEvents.sort((a, b) => (b === selectedEvent) - (a === selectedEvent) || a.rank - b.rank);
  markerStrip.replaceChildren();
  let rowCount = 0;
  for (const [columnIndex, group] of Map.groupBy(visibleEvents, getColumnIndex)) {
    const markers = group.slice(0, group.length > MARKER_ROW_COUNT ? MARKER_ROW_COUNT - 1 : undefined).map(makeEventMarker);
    if (markers.length < group.length) markers.push(makeGroupMarker(group, group.length - markers.length));
    markers.forEach((marker, rowIndex) => Object.assign(marker.style, {
      left: `${PLOT_MARGIN.l + columnIndex * columnWidth}px`, top: `${rowIndex * MARKER_ROW_HEIGHT}px`, width: `${columnWidth - 2}px`}));
    markerStrip.append(...markers);
    rowCount = Math.max(rowCount, markers.length);
  }
  markerStrip.style.height = `${rowCount * MARKER_ROW_HEIGHT}px`;
}

// The table

/** Show or hide the details of `event`. Its traces are plotted when they are first shown. */
function setExpanded(event, isExpanded) {
  const element = getEventElement(event);
  element.querySelector(".toggle").setAttribute("aria-expanded", isExpanded);
  element.querySelector(".detail").hidden = !isExpanded;
  if (!isExpanded) return;
  element.querySelectorAll(".event-plot").forEach((container, index) =>
    container.data ? Plotly.Plots.resize(container) : plotTrace(container, event.context.traces[index], event.context));
}

// Each key sorts in ascending order.
const SORT_KEYS = {id: event => event.id, time: event => event.start, source: event => event.source,
  sensor: event => event.sensors[0] ?? "", strength: event => -event.rank};

function sortEvents(key, isDescending) {
  const getKey = SORT_KEYS[key];
  const compare = (a, b) => typeof a === "string" ? a.localeCompare(b, "en", {numeric: true}) : a - b;
  const sorted = events.toSorted((a, b) => (isDescending ? -1 : 1) * (compare(getKey(a), getKey(b)) || a.id - b.id));
  eventTable.append(...sorted.map(getEventElement));
  for (const header of eventTable.tHead.querySelectorAll("th")) {
    header.ariaSort = header.dataset.key === key ? (isDescending ? "descending" : "ascending") : null;
  }
  return sorted;
}

function matchesFilters(event) {
  const filters = filterForm.elements;
  const start = filters.from.value ? parseTime(filters.from.value) : -Infinity;
  const end = filters.to.value ? parseTime(`${filters.to.value}T23:59:59.999`) : Infinity;
  return overlaps(event, [start, end])
    && (!markerGroup || markerGroup.has(event))
    && (!filters.sensor.value || event.sensors.includes(filters.sensor.value))
    && (!filters.strength.value || (event.strength ?? -Infinity) >= filters.strength.valueAsNumber)
    && ["source", "state", "annotation"].every(name => !filters[name]?.value || filters[name].value === event[name]);
}

function applyFilters() {
  filteredEvents = events.filter(matchesFilters);
  for (const event of events) getEventElement(event).hidden = !filteredEvents.includes(event);
  document.getElementById("shown-count").textContent = filteredEvents.length;
  document.getElementById("group-note").hidden = !markerGroup;
  plotPeaks();
  placeMarkers();
}

function clearFilters() {
  filterForm.reset();
  markerGroup = null;
  applyFilters();
}

// Links between the timeline and the table

function selectEvent(event) {
  selectedEvent = event;
  if (!filteredEvents.includes(event)) clearFilters();
  for (const other of events) getEventElement(other).classList.toggle("selected", other === event);
  highlightEvent(event);
  placeMarkers();
}

function showInTable(event) {
  selectEvent(event);
  setExpanded(event, true);
  getEventElement(event).scrollIntoView();
  getEventElement(event).querySelector(".toggle").focus({preventScroll: true});
}

function showOnTimeline(event) {
  selectEvent(event);
  setTimelineRange((event.start + event.end) / 2, Math.max(3 * (event.end - event.start), EVENT_ZOOM_ROWS * timeline.step));
  document.getElementById("scores").scrollIntoView();
}

function followLink(hash) {
  const [, target, id] = hash.match(/^#(event|timeline)-(\d+)$/) ?? [];
  if (eventsById.has(id)) (target === "event" ? showInTable : showOnTimeline)(eventsById.get(id));
  else document.getElementById(hash.slice(1))?.scrollIntoView();
}

// Start

// plotly takes a swipe for a zoom. It never sees the touch, so the page scrolls, and a tap still arrives as a click.
document.addEventListener("touchstart", touch => touch.target.closest(".js-plotly-plot") && touch.stopPropagation(), true);

// JupyterLab gives the page another base URL, against which the browser would resolve a fragment and leave the page.
document.addEventListener("click", click => {
  const link = click.target.closest("a[href^='#']");
  if (!link) return;
  click.preventDefault();
  followLink(link.getAttribute("href"));
});
window.addEventListener("hashchange", () => followLink(location.hash));

for (const button of document.querySelectorAll("#zoom button")) {
  button.onclick = () => {
    const [start, end] = getTimelineRange();
    const duration = end - start - timeline.step;
    setTimelineRange((start + end) / 2 + duration * button.dataset.shift, duration * button.dataset.scale);
  };
}
plotTimeline();

if (events.length) {
  for (const header of eventTable.tHead.querySelectorAll("th")) {
    const {key} = header.dataset;
    header.onclick = () => sortEvents(key, header.ariaSort ? header.ariaSort === "ascending" : key === "strength");
  }
  for (const event of events) {
    const element = getEventElement(event);
    element.querySelector(".overview").onclick = () => setExpanded(event, element.querySelector(".detail").hidden);
  }
  filterForm.oninput = applyFilters;
  filterForm.onsubmit = submission => submission.preventDefault();
  document.getElementById("clear-filters").onclick = clearFilters;
  setExpanded(sortEvents(eventTable.dataset.sort, true)[0], true);
  applyFilters();
  followLink(location.hash);
}
