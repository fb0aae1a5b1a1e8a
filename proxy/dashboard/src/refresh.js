// Fetches the page again, and patches in what changed. Elements stay, so scrolling, typing and selections do too.

const KEY = "brim-admin-key";
const RETRY_SECONDS = 2;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const state = /** @type {HTMLElement} */ (document.getElementById("state"));
/** @type {number | undefined} */
let timer;
/** Counts fetches, so that a slow one can't overwrite a later one. */
let turns = 0;

const keyField = () => /** @type {HTMLInputElement | null} */ (main.querySelector("[type=password]"));

/** @param {string} text @param {string} style */
function say(text, style) {
  Object.assign(state, { textContent: text, className: style, hidden: !text });
}

/**
 * Makes `old` look like `fresh`, and says whether selected text was left as it was.
 * @param {ChildNode} old @param {ChildNode} fresh @returns {boolean}
 */
function patch(old, fresh) {
  if (old.isEqualNode(fresh) || (old === document.activeElement && old instanceof HTMLSelectElement)) return false;
  if (old instanceof Text && fresh instanceof Text) {
    const isSelected = getSelection()?.type === "Range" && getSelection()?.containsNode(old, true);
    if (!isSelected) old.data = fresh.data;
    return Boolean(isSelected);
  }
  if (!(old instanceof HTMLElement && fresh instanceof HTMLElement) || old.tagName !== fresh.tagName) {
    old.replaceWith(fresh);
    return false;
  }
  // The reader opens and closes details.
  for (const name of old.getAttributeNames().filter((name) => name !== "open")) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  olds.slice(freshes.length).forEach((node) => node.remove());
  old.append(...freshes.slice(olds.length));
  return olds.slice(0, freshes.length).map((node, index) => patch(node, freshes[index])).includes(true);
}

/** @returns {Record<string, string>} */
function headers() {
  const key = sessionStorage.getItem(KEY);
  const bytes = new TextEncoder().encode(`:${key}`);
  return { accept: "text/html", ...(key && { authorization: `Basic ${btoa(String.fromCharCode(...bytes))}` }) };
}

/** @param {boolean} isNewView */
async function refresh(isNewView) {
  const turn = ++turns;
  clearTimeout(timer);
  if (document.hidden && !isNewView) return;
  let [problem, fresh] = ["does not answer", /** @type {HTMLElement | null} */ (null)];
  try {
    // The address may hold a password, which fetch refuses.
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { headers: headers(), signal: AbortSignal.timeout(10_000) });
    problem = `answers with error ${response.status}`;
    fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  } catch {
    // The banner below says so.
  }
  if (turn !== turns) return;
  if (!fresh) {
    say(`The server ${problem}. These are its last figures.`, "failure");
    timer = setTimeout(refresh, 1000 * RETRY_SECONDS, isNewView);
    return;
  }
  if (isNewView || !fresh.dataset.refresh) {
    main.replaceChildren();
    scrollTo(0, 0);
  }
  say(patch(main, fresh) ? "Selected text is not updated until you let it go." : "", "warning held");
  if (main.dataset.refresh) {
    timer = setTimeout(refresh, 1000 * Number(main.dataset.refresh), false);
  } else {
    sessionStorage.removeItem(KEY);
    keyField()?.focus();
  }
}

/** @param {string} search */
function go(search) {
  history.pushState(null, "", search);
  refresh(true);
}

/** Goes to the same view, with the form's fields in place of the address's. @param {HTMLFormElement} form */
function send(form) {
  const query = new URLSearchParams(location.search);
  query.delete("find");
  new FormData(form).forEach((value, name) => (value ? query.set(name, String(value)) : query.delete(name)));
  go(`?${query}`);
}

main.addEventListener("click", (event) => {
  const link = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link);
  }
});
main.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLSelectElement && target.form) send(target.form);
});
main.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  event.preventDefault();
  if (main.dataset.refresh) return send(form);
  sessionStorage.setItem(KEY, keyField()?.value ?? "");
  refresh(true);
});
addEventListener("popstate", () => refresh(true));
document.addEventListener("visibilitychange", () => main.dataset.refresh && refresh(false));

if (main.dataset.refresh) timer = setTimeout(refresh, 1000 * Number(main.dataset.refresh), false);
else if (sessionStorage.getItem(KEY)) refresh(true);

export {};
