// Recorded text reaches the page only through textContent, so it can never become markup.
const root = document.documentElement;
const cards = document.querySelector(".cards");
const panel = document.getElementById("details");
const rows = [...cards.querySelectorAll(".row")];
const details = JSON.parse(document.getElementById("data").textContent);

const system = matchMedia("(prefers-color-scheme: dark)");
system.onchange = () => root.classList.toggle("dark", system.matches);
system.onchange();
document.getElementById("theme").onclick = () => root.classList.toggle("dark");

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function addFacts(parent, pairs) {
  const list = add(parent, "dl");
  for (const [name, value] of pairs) {
    const pair = add(list, "div");
    add(pair, "dt", name);
    add(pair, "dd", value);
  }
}

function addMessages(parent, pairs) {
  const conversation = add(parent, "div");
  conversation.className = "conversation";
  for (const [role, text] of pairs) {
    const message = add(conversation, "div");
    message.className = "message";
    message.dataset.role = role;
    add(message, "small", role);
    add(message, "p", text).dir = "auto";
  }
}

function closeDetails() {
  cards.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  panel.hidden = true;
}

function select(row) {
  closeDetails();
  row.parentNode.querySelector('[tabindex="0"]').tabIndex = -1;
  row.tabIndex = 0;
  row.setAttribute("aria-selected", "true");
  row.focus();
  panel.replaceChildren();
  add(panel, "button", "Close").onclick = closeDetails;
  details[rows.indexOf(row)].forEach(([title, look, pairs], position) => {
    const section = look === "folded" ? add(panel, "details") : panel;
    add(section, look === "folded" ? "summary" : position ? "h3" : "h2", title);
    (look === "messages" ? addMessages : addFacts)(section, pairs);
  });
  panel.hidden = false;
}

function expand(row, open) {
  if (!row.hasAttribute("aria-expanded")) return;
  row.setAttribute("aria-expanded", open);
  let closedAt = Infinity;
  for (const each of row.parentNode.querySelectorAll(".row")) {
    const level = Number(each.getAttribute("aria-level"));
    each.hidden = level > closedAt;
    if (!each.hidden) closedAt = each.getAttribute("aria-expanded") === "false" ? level : Infinity;
  }
}

cards.onclick = ({ target }) => {
  const row = target.closest(".row");
  if (!row) return;
  if (target.matches("[aria-expanded] .twist")) expand(row, row.getAttribute("aria-expanded") === "false");
  else select(row);
};

cards.onkeydown = (event) => {
  const { key, target: row } = event;
  if (!row.matches(".row")) return;
  const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[key];
  if (step !== undefined) {
    const shown = rows.filter((each) => each.parentNode === row.parentNode && !each.hidden);
    select(shown[shown.indexOf(row) + step] ?? row);
  } else if (key === "ArrowLeft" || key === "ArrowRight") expand(row, key === "ArrowRight");
  else if (key === "Escape") closeDetails();
  else return;
  event.preventDefault();
};
