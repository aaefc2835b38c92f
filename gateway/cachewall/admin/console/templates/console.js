// Keeps a page fresh, and sends its forms to the admin API.
"use strict";

const REFRESH_MS = 5000;
const TIMEOUT_MS = 10000;

const byId = (id) => document.getElementById(id);
let freshAt = new Date();
let lastRefresh = 0; // Only the newest of several that overlap counts.

function isBeingUsed(region) {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && region.contains(selection.anchorNode);
  const hasTyping = [...region.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
  return hasSelection || hasTyping;
}

// Replace a region, and keep what was open in it and the place of the keyboard's focus.
function replaceRegion(region, fresh) {
  for (const details of region.querySelectorAll("details[open]")) {
    fresh.querySelector(`#${details.id}`)?.setAttribute("open", "");
  }
  if (region.isEqualNode(fresh)) return;
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  region.replaceWith(fresh);
  if (!focused) return;
  const describe = (element) => [element.tagName, element.name, element.href, element.form?.action, element.closest("details")?.id, element.ariaLabel].join();
  const alike = [...fresh.querySelectorAll(focused.tagName)].filter((element) => describe(element) === describe(focused));
  (alike.find((element) => element.textContent === focused.textContent) ?? (focused.tagName === "SUMMARY" ? alike[0] : null))?.focus({ preventScroll: true });
}

async function refresh(changedForm = null) {
  const number = ++lastRefresh;
  let page;
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (reply.status === 401) return location.reload();
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!page.getElementById("footer")) throw new Error(`status ${reply.status}`);
  } catch {
    byId("stale").textContent = `The gateway does not answer. This page is from ${freshAt.toLocaleTimeString()}, and may be wrong now.`;
    byId("stale").hidden = false;
    return;
  }
  if (number !== lastRefresh && !changedForm) return;
  if (page.querySelectorAll(".live").length !== document.querySelectorAll(".live").length) return location.reload();
  freshAt = new Date();
  byId("stale").hidden = true;
  document.title = page.title;
  byId("csrf-token").value = page.getElementById("csrf-token").value; // Another tab may have logged in anew.
  for (const region of document.querySelectorAll(".live")) {
    if (region.contains(changedForm) || !isBeingUsed(region)) replaceRegion(region, page.getElementById(region.id));
  }
}

// A field named `a.b` becomes {a: {b: ...}}. Empty fields are left out.
function bodyOf(form) {
  const fields = [...new FormData(form)];
  for (const select of form.querySelectorAll("select[data-names]")) {
    fields.push([select.value, byId(select.dataset.names).value]);
  }
  const body = {};
  for (const [name, value] of fields.filter(([, value]) => value.trim())) {
    const [key, inner] = name.split(".");
    body[key] = inner ? { ...body[key], [inner]: value.trim() } : value.trim();
  }
  return body;
}

function say(tone, text, code = "") {
  const result = byId("result");
  result.className = `notice ${tone}`;
  const dismiss = Object.assign(document.createElement("button"), { textContent: "Dismiss" });
  dismiss.addEventListener("click", () => result.replaceChildren());
  result.replaceChildren(text, " ");
  if (code) result.append(Object.assign(document.createElement("code"), { textContent: code }), " ");
  if (tone !== "unknown") result.append(dismiss);
}

async function send(form, button) {
  const { method, nameInPath, then } = form.dataset;
  const body = bodyOf(form);
  const headers = { "content-type": "application/json", "x-cachewall-csrf": byId("csrf-token").value };
  let address = button?.getAttribute("formaction") ?? form.getAttribute("action");
  if (nameInPath) {
    address += encodeURIComponent(body[nameInPath] ?? " ");
    headers["if-none-match"] = "*"; // so that adding never replaces
  }
  const reply = await fetch(address, { method, headers, body: JSON.stringify(body) });
  const answer = await reply.json().catch(() => ({}));
  if (reply.status === 401) return say("bad", "Your session has ended. Load the page again, and log in.");
  if (!reply.ok) return say("bad", answer.error?.message ?? `The gateway answered ${reply.status}.`);
  if (then) return location.assign(then + encodeURIComponent(body[nameInPath]));
  form.reset();
  if (answer.key) return say("good", "Copy the key now. It is not shown again.", answer.key);
  say("good", answer.message ?? button?.dataset.done ?? form.dataset.done);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.method) return;
  event.preventDefault();
  const question = event.submitter?.dataset.confirm ?? form.dataset.confirm;
  if (form.ariaBusy || (question && !confirm(question))) return;
  form.ariaBusy = "true";
  say("unknown", form.dataset.busy ?? "Working …");
  try {
    await send(form, event.submitter);
  } catch {
    say("bad", "The gateway did not answer, so the change may or may not have been made.");
  }
  form.ariaBusy = null;
  await refresh(form);
  if (document.activeElement === document.body) byId("result").focus();
});

(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    if (byId("updating").checked) await refresh();
  }
})();
