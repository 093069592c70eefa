"use strict";

function filterItems(input) {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  const items = input.closest("section, main").querySelectorAll(input.dataset.among);
  let matchCount = 0;
  for (const item of items) {
    const text = item.textContent.toLowerCase();
    item.hidden = !words.every((word) => text.includes(word));
    matchCount += !item.hidden;
  }
  const counts = [matchCount, items.length].map((count) => count.toLocaleString("en"));
  input.nextElementSibling.value = words.length ? counts.join(" of ") : "";
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard API.
    getSelection().selectAllChildren(command);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = label), 2000);
}

function expandJob(hash) {
  const job = document.getElementById(hash.slice(1));
  if (job) {
    job.hidden = false;
    job.open = true;
    job.scrollIntoView();
    job.querySelector("summary").focus();
  }
}

addEventListener("input", ({ target }) => filterItems(target));
addEventListener("click", ({ target }) => {
  const link = target.closest("a");
  if (link) setTimeout(expandJob, 0, link.hash);
  if (target.matches(".command button")) copyCommand(target);
});
addEventListener("hashchange", () => expandJob(location.hash));
expandJob(location.hash);
