const search = document.querySelector(".search");
if (search) {
  const [input, output] = search.children;
  // A row is matched by what it shows while closed, not by its source diff.
  const rows = [...document.querySelectorAll(".row")].map((element) => ({
    element,
    text: (element.querySelector("summary") ?? element).textContent.toLowerCase(),
  }));
  const filter = () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const { element, text } of rows) element.hidden = !words.every((word) => text.includes(word));
    const shown = rows.filter(({ element }) => !element.hidden).length;
    output.textContent = words.length ? `${shown} of ${rows.length} rows` : "";
  };
  input.addEventListener("input", filter);
  search.hidden = false;
}

document.addEventListener("click", ({ target }) => {
  const row = target.hash && document.getElementById(target.hash.slice(1));
  if (row) Object.assign(row, { hidden: false, open: true });
});
