"use strict";
// User text is inserted only as text nodes. The server escapes the text in the SVG graph.

const POLL_INTERVAL_MS = 500;
const getElement = (id) => document.getElementById(id);
const formatInteger = new Intl.NumberFormat("en").format;
const formatCompact =
  new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

let renderedGraph = { jobId: null, nodes: new Map() };
let refreshQueue = Promise.resolve();

async function callApi(path, method = "GET") {
  const response = await fetch(`/api/${path}${location.search}`, { method });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

const createNote = (...children) => createElement("p", "note", ...children);

function createHeading(badge, code) {
  return createElement("h4", "",
    createElement("span", "badge", badge), " ", createElement("code", "", code));
}

function createTable(headings, rows) {
  const createRow = (tag, cells) =>
    createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  const head = createElement("thead", "", ...(headings ? [createRow("th", headings)] : []));
  const body = createElement("tbody", "", ...rows.map((cells) => createRow("td", cells)));
  const table = createElement("table", "", head, body);
  return createElement("div", "records", createElement("div", "scrolls", table));
}

// Replace only the children that changed, to preserve the text selection and scroll position.
function updateSections(parent, sections) {
  sections.forEach((section, index) => {
    const oldSection = parent.children[index];
    if (!oldSection) return parent.append(section);
    if (oldSection.isEqualNode(section)) return;
    const scrollTop = oldSection.querySelector(".scrolls")?.scrollTop ?? 0;
    oldSection.replaceWith(section);
    section.querySelector(".scrolls")?.scrollTo(0, scrollTop);
  });
  while (parent.children.length > sections.length) parent.lastChild.remove();
}

function updateJobMenu(jobs) {
  const menu = getElement("jobs");
  const options = new Map([...menu.options].slice(1).map((option) => [+option.value, option]));
  for (const job of jobs) {
    const option = options.get(job.id) ?? new Option("", job.id);
    if (!options.delete(job.id)) menu.add(option, 1);
    const text = `${job.id}: ${job.site} (${job.state})`;
    if (option.text !== text) option.text = text;
  }
  for (const staleOption of options.values()) staleOption.remove();
}

async function renderGraph(job) {
  const { svg, boxes: stepIds } = await callApi(`jobs/${job.id}/drawing`);
  const graph = getElement("graph");
  graph.innerHTML = svg;
  graph.firstChild.setAttribute("role", "group");
  const groups = graph.querySelectorAll("g");
  const nodes = new Map(stepIds.map((id, index) => [id, groups[index]]));
  renderedGraph = { jobId: job.id, nodes };
  for (const step of job.steps) {
    const node = nodes.get(step.id);
    node?.append(createSvgElement("text", { class: "rate", x: 144, y: -6 }));
    if (node && step.can_sample) addSamplingToggle(node, step);
  }
}

function addSamplingToggle(node, step) {
  const toggleSampling = () => enqueueRefresh(() => {
    const isSampling = node.getAttribute("aria-pressed") === "true";
    return callApi(`sampling/${step.id}`, isSampling ? "DELETE" : "PUT");
  });
  node.setAttribute("role", "button");
  node.setAttribute("tabindex", 0);
  node.addEventListener("click", toggleSampling);
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    toggleSampling();
  });
}

function updateNode(node, step, failures) {
  const [, counts, rate] = node.querySelectorAll("text");
  const formatNumber = step.lost && step.received >= 1e6 ? formatCompact : formatInteger;
  const text = [[step.received, "in"], [step.emitted, "out"]]
    .filter(([count]) => count !== null)
    .map(([count, direction]) => `${formatNumber(count)} ${direction}`)
    .join(" · ");
  if (counts.childNodes.length !== 2) {
    counts.replaceChildren("", createSvgElement("tspan", { class: "lost" }));
  }
  counts.firstChild.data = text;
  counts.lastChild.textContent = step.lost ? `${text && " · "}${formatNumber(step.lost)} lost` : "";
  node.querySelector(".name").setAttribute("y", counts.textContent ? 19 : 28);
  rate.textContent = step.rate ? `${formatCompact(step.rate)}/s` : "";
  const hasFailed = failures.some((group) => group.step === step.id && group.outcome === "failed");
  node.setAttribute("class", step.lost ? `lossy ${hasFailed ? "failed" : "ignored"}` : "");
  if (step.can_sample) node.setAttribute("aria-pressed", step.sampling);
}

function createSampleSection(step, job) {
  const state = step.sampling ? "sampling" : "paused";
  const hasResults = step.samples.some((sample) => sample.result !== null);
  const rows = step.samples.map(({ partition, position, record, result }) =>
    [`${partition}: ${formatInteger(position)}`, record, ...(hasResults ? [result ?? ""] : [])]);
  const headings = ["Partition: position", "Record", ...(hasResults ? ["Returned"] : [])];
  const emptyMessage = job.state === "running"
    ? "Waiting for a record."
    : "This job is over. The operator will be sampled if a later job runs it.";
  return createElement("section", `group ${state}`,
    createHeading(state, step.name),
    rows.length ? createTable(headings, rows.reverse()) : createNote(emptyMessage));
}

function createFailureSection(group, job) {
  const name = job.steps.find((step) => step.id === group.step)?.name ?? "the job";
  const recordCount = formatCount(group.count, "record");
  return createElement("section", `group ${group.outcome}`,
    createHeading(group.outcome, group.error),
    createNote(`${recordCount} in `, createElement("code", "", name), `, at ${group.where}`),
    createElement("pre", "source", createElement("span", "failing", group.source)),
    createTable(null, group.records.map(({ origin, record }) => [origin, record])));
}

async function updatePage() {
  const { jobs } = await callApi("jobs");
  updateJobMenu(jobs);
  getElement("notice").textContent = jobs.length ? "" : "Waiting for a job.";
  if (!jobs.length) return;
  const newestJob = jobs.findLast((job) => job.state === "running") ?? jobs.at(-1);
  const job = await callApi(`jobs/${getElement("jobs").value || newestJob.id}`);
  if (renderedGraph.jobId !== job.id) await renderGraph(job);
  getElement("job").hidden = false;
  getElement("job").className = `job ${job.state}`;
  getElement("state").textContent = job.state;
  getElement("site").textContent = job.site;
  const startedTasks = formatCount(job.tasks_started, "started task");
  getElement("facts").textContent =
    `${job.seconds.toFixed(1)} s · ${formatInteger(job.tasks_ended)} of ${startedTasks} ended`;
  for (const step of job.steps) {
    const node = renderedGraph.nodes.get(step.id);
    if (node) updateNode(node, step, job.failures);
  }
  const sampledSteps = job.steps.filter((step) => step.sampling || step.samples.length);
  updateSections(getElement("samples"), sampledSteps.map((step) => createSampleSection(step, job)));
  const sections = job.failures.map((group) => createFailureSection(group, job));
  if (job.more_failures) {
    sections.push(createNote(`And ${formatCount(job.more_failures, "record")} in smaller groups.`));
  }
  if (!sections.length) sections.push(createNote("No record has failed."));
  updateSections(getElement("failures"), sections);
}

// Refreshes run serially, so that a stale response never overwrites the result of a click.
function enqueueRefresh(beforeUpdate = () => {}) {
  refreshQueue = refreshQueue.then(beforeUpdate).then(updatePage).catch((error) => {
    getElement("notice").textContent = error instanceof TypeError
      ? "The run has ended. The page shows its last known state."
      : `The inspector returned an error: ${error.message}`;
  });
  return refreshQueue;
}

async function pollApi() {
  if (!document.hidden) await enqueueRefresh();
  setTimeout(pollApi, POLL_INTERVAL_MS);
}

getElement("jobs").addEventListener("change", () => enqueueRefresh());
pollApi();
