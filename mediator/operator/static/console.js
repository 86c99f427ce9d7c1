// Pages work without this script. It keeps them up to date, and shows times in the reader's zone.

const REFRESH_MS = 2000;
const PATIENCE_MS = 8000;

const hours = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const formats = {
  short: new Intl.DateTimeFormat(undefined, hours),
  today: new Intl.DateTimeFormat(undefined, { ...hours, second: "2-digit" }),
  full: new Intl.DateTimeFormat(undefined, { ...hours, second: "2-digit", month: "short", day: "numeric" }),
};

function localise(root) {
  const today = new Date().toDateString();
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const form = time.dataset.form === "full" && date.toDateString() === today ? "today" : time.dataset.form;
    time.title = time.dateTime;
    time.textContent = formats[form].format(date);
  }
}

// Changes only what differs, so that focus, open menus and typed text survive an update.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.nodeType !== Node.ELEMENT_NODE) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((node, at) => (before[at] ? patch(before[at], node) : shown.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.redirected) return location.assign(response.url);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localise(page);
  patch(document.querySelector("main"), page.querySelector("main"));
  document.title = page.title;
}

async function keepUpToDate(pause) {
  const stale = document.getElementById("stale");
  while (document.querySelector("main[data-updates]")) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    pause = REFRESH_MS;
    // Someone who is selecting an id wants it to hold still.
    if (document.hidden || document.querySelector("main").contains(selected())) continue;
    stale.hidden = await refresh().then(() => true, () => false);
  }
}

function selected() {
  const selection = getSelection();
  return selection.isCollapsed ? null : selection.anchorNode;
}

// The demo's link carries its token in the fragment, which a browser sends to no server.
function signInFromLink() {
  const form = document.getElementById("sign-in");
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!form || !token) return;
  history.replaceState(null, "", location.pathname);
  form.elements.token.value = token;
  form.submit();
}

// A notice is about what was just done, and must not come back with a reload or a bookmark.
function dropNoticeFromAddress() {
  const acted = new URLSearchParams(location.search).has("done");
  if (acted) history.replaceState(null, "", location.pathname);
  return acted;
}

localise(document);
signInFromLink();
keepUpToDate(dropNoticeFromAddress() ? REFRESH_MS / 4 : REFRESH_MS);
