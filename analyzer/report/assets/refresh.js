// Keeps a dashboard page current, and keeps what its reader chose, opened and zoomed.
"use strict";
(() => {
  const EVERY_MS = 2000;
  let version = document.documentElement.dataset.version, pressed = false;
  addEventListener("pointerdown", () => { pressed = true; });
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => { pressed = false; });

  function replace(page) {
    const old = document.querySelector("main"), fresh = page.querySelector("main");
    for (const { name, value } of old.querySelectorAll("input:checked")) {
      for (const input of fresh.querySelectorAll("input")) {
        if (input.name === name) input.checked = input.value === value;
      }
    }
    for (const { id } of old.querySelectorAll("details[open]")) page.getElementById(id)?.setAttribute("open", "");
    const top = scrollY;
    old.replaceWith(fresh);
    document.title = page.title;
    TraceML.redraw();
    scrollTo(scrollX, top);
  }

  async function poll() {
    let answered = true;
    if (!document.hidden) {
      try {
        const answer = await fetch(location.href, { headers: { "X-Shown-Version": version } });
        const text = await answer.text();
        if (answer.status === 200 && !pressed && getSelection().isCollapsed) {
          const page = new DOMParser().parseFromString(text, "text/html");
          version = page.documentElement.dataset.version;
          replace(page);
        }
        answered = answer.ok;
      } catch {
        answered = false;
      }
    }
    document.getElementById("stale").hidden = answered;
    setTimeout(poll, answered ? EVERY_MS : 5 * EVERY_MS);
  }
  setTimeout(poll, EVERY_MS);
})();
