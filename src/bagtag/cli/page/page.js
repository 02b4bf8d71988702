// Recorded text reaches the page only through textContent, so it can never become markup.
const root = document.documentElement;
const tree = document.getElementById("rows");
const panel = document.getElementById("details");
const rows = [...tree.querySelectorAll(".row")];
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

function closeDetails() {
  tree.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  panel.hidden = true;
}

function select(row) {
  closeDetails();
  tree.querySelector('[tabindex="0"]').tabIndex = -1;
  row.tabIndex = 0;
  row.setAttribute("aria-selected", "true");
  row.focus();
  panel.replaceChildren();
  add(panel, "button", "Close").onclick = closeDetails;
  details[rows.indexOf(row)].forEach(([title, pairs], position) => {
    add(panel, position ? "h3" : "h2", title);
    const list = add(panel, "dl");
    for (const [name, value] of pairs) {
      const pair = add(list, "div");
      add(pair, "dt", name);
      add(pair, "dd", value);
    }
  });
  panel.hidden = false;
}

function expand(row, open) {
  if (!row.hasAttribute("aria-expanded")) return;
  row.setAttribute("aria-expanded", open);
  let closedAt = Infinity;
  for (const each of rows) {
    const level = Number(each.getAttribute("aria-level"));
    each.hidden = level > closedAt;
    if (!each.hidden) closedAt = each.getAttribute("aria-expanded") === "false" ? level : Infinity;
  }
}

tree.onclick = ({ target }) => {
  const row = target.closest(".row");
  if (!row) return;
  if (target.matches("[aria-expanded] .twist")) expand(row, row.getAttribute("aria-expanded") === "false");
  else select(row);
};

tree.onkeydown = (event) => {
  const { key, target: row } = event;
  const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[key];
  if (step !== undefined) {
    const shown = rows.filter((each) => !each.hidden);
    select(shown[shown.indexOf(row) + step] ?? row);
  } else if (key === "ArrowLeft" || key === "ArrowRight") expand(row, key === "ArrowRight");
  else if (key === "Escape") closeDetails();
  else return;
  event.preventDefault();
};
