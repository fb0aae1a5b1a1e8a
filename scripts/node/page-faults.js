// For browser.py: lists the charts and tables of a page that are clipped, empty or impossible.
() => {
  const faults = [], box = (element) => element.getBoundingClientRect();
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const check = (isRight, what, element) => isRight || faults.push(`${what}: ${element.textContent.trim().slice(0, 80)}`);
  const holds = (outer, inner) => outer.left - 1 <= inner.left && inner.right <= outer.right + 1
    && outer.top - 1 <= inner.top && inner.bottom <= outer.bottom + 1;
  // A line of text has room above and below its letters.
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;

  check(document.documentElement.scrollWidth <= innerWidth, "the page scrolls sideways", document.body);
  for (const section of all("section")) {
    check(section.scrollWidth <= section.clientWidth + 1, "clipped", section);
    check(section.querySelector(".bar, svg, td, .claim, pre, form"), "empty", section);
  }
  for (const cell of all("td:not(:empty)")) check(box(cell).width > 0, "hidden", cell);
  for (const bar of all(".bar")) check(box(bar).right <= box(bar.parentNode).right + 3, "too long", bar.parentNode.previousElementSibling);
  for (const svg of all("svg")) {
    const [section, texts] = [svg.parentNode, all("text", svg)];
    const marks = all("[stroke^='var(--line'], [fill^='var(--line']", svg);
    check(marks.length > 0, "nothing is drawn", section);
    for (const part of [...texts, ...marks]) check(holds(box(svg), box(part)), `${part.tagName} is cut off`, section);
    for (const [index, text] of texts.entries()) {
      check(Math.min(box(text).height, box(text).width * 2) >= 11 || text.textContent.trim().length < 2, "too small", text);
      check(!texts.slice(0, index).some((other) => overlap(box(text), box(other))), "overprinted", section);
    }
    const roof = svg.querySelector("polyline[stroke='var(--muted)'][stroke-width='2']");
    for (const dot of roof ? all("circle", svg) : []) {
      const [x, y, [left, knee]] = [dot.cx.baseVal.value, dot.cy.baseVal.value, roof.points];
      const limit = x >= knee.x ? knee.y : left.y + (knee.y - left.y) * (x - left.x) / (knee.x - left.x);
      check(y >= limit - 2, "a dot is above the roof", section);
    }
  }
  return faults;
}
