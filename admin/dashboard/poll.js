// Keeps the page current, and asks for the admin token when the port wants one.

const PATIENCE_MS = 5000;
const STORED_TOKEN = "anteroom-token";

/** The server's explanation of why it needs a token. */
class Unauthorized extends Error {}

/** @type {(selector: string) => HTMLElement} */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @template Reply @param {string} path @returns {Promise<Reply>} */
export async function read(path) {
  const token = sessionStorage.getItem(STORED_TOKEN);
  // A header's value is bytes, which `fetch` takes as one character each.
  const bytes = String.fromCharCode(...new TextEncoder().encode(`Bearer ${token}`));
  const headers = token == null ? undefined : { authorization: bytes };
  const reply = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (reply.status === 401) {
    const objection = await reply.text();
    if (objection.includes("Bearer")) throw new Unauthorized(token == null ? "" : "That token was refused.");
    throw new Unauthorized(objection);
  }
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

/** Replaces only what changed, so that a selection or an open menu elsewhere survives.
 * @type {(parent: HTMLElement, children: HTMLElement[]) => void} */
function show(parent, children) {
  for (const [index, child] of children.entries()) {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  }
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

/** @type {(objection: string) => Promise<void>} */
function askForToken(objection) {
  const [form, field] = [find("#sign-in"), /** @type {HTMLInputElement} */ (find("#token"))];
  find("#objection").textContent = objection;
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_TOKEN, field.value.trim());
      field.value = "";
      form.hidden = true;
      resolve();
    };
  });
}

/** @type {(part: string, everyMs: number, render: () => Promise<HTMLElement[]>) => Promise<never>} */
export async function keepShowing(part, everyMs, render) {
  const [main, state, pause] = [find("main"), find("#state"), find("#pause")];
  find("#part").textContent = part;
  document.title = `Anteroom ${part}`;
  let isPaused = false;
  const say = (/** @type {string} */ text, isStale = false) => {
    if (state.textContent !== text) state.textContent = text;
    state.classList.toggle("bad", isStale);
    main.classList.toggle("stale", isStale);
  };
  pause.onclick = () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Resume" : "Pause";
    say(isPaused ? "Paused" : "Live");
  };
  for (;;) {
    try {
      const panels = isPaused || document.hidden ? null : await render();
      if (panels && !isPaused) {
        show(main, panels);
        say("Live");
      }
    } catch (error) {
      if (error instanceof Unauthorized) {
        show(main, []);
        say("Locked");
        await askForToken(error.message);
        continue;
      }
      say(`Not live: ${error instanceof Error ? error.message : error}`, true);
    }
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}
