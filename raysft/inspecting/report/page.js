// This shows one sample at a time, and lets the user search them. Without scripts, the page lists them all.
const controls = document.querySelector(".controls");
if (controls) {
  const samples = [...document.querySelectorAll("article")];
  const sourceMenu = controls.querySelector("select");
  const searchBox = controls.querySelector("input");
  const counter = controls.querySelector("output");
  let current = 0;

  const isMatch = (sample) => {
    const isFromSource = !sourceMenu.value || sample.dataset.source === sourceMenu.value;
    return isFromSource && sample.textContent.toLowerCase().includes(searchBox.value.toLowerCase());
  };

  const show = (index) => {
    const matches = samples.filter(isMatch);
    if (matches.length) {
      current = (index + matches.length) % matches.length;
      counter.textContent = `${current + 1} of ${matches.length}`;
    } else {
      current = 0;
      counter.textContent = "no match";
    }
    for (const sample of samples) sample.hidden = sample !== matches[current];
  };

  for (const source of new Set(samples.map((sample) => sample.dataset.source))) {
    sourceMenu.add(new Option(source, source));
  }
  sourceMenu.addEventListener("change", () => show(0));
  searchBox.addEventListener("input", () => show(0));
  document.getElementById("previous").addEventListener("click", () => show(current - 1));
  document.getElementById("next").addEventListener("click", () => show(current + 1));
  controls.hidden = false;
  show(0);
}
