// Pointing at a step in one chart shows every curve's nearest value in all of them.
const all = (selector) => [...document.querySelectorAll(selector)];
const readings = all("[data-readout]").map((node) => [node, node.textContent, ...JSON.parse(node.dataset.readout)]);

function show(step, last) {
  const isOn = step !== undefined;
  document.body.classList.toggle("pointing", isOn);
  for (const node of all(".at")) node.textContent = isOn ? `near step ${step.toLocaleString("en")}` : "latest";
  if (isOn) for (const node of all(".cursor")) for (const end of ["x1", "x2"]) node.setAttribute(end, `${100 * step / last}%`);
  for (const [node, latest, steps, texts] of readings) {
    const distances = steps.map((each) => Math.abs(each - step));
    const hasEnded = step > steps.at(-1) + last / 100;
    node.textContent = !isOn ? latest : hasEnded ? "\u2013" : texts.split("|")[distances.indexOf(Math.min(...distances))];
  }
}

for (const plot of all(".plot")) {
  const frame = plot.parentNode, last = Number(plot.dataset.last);
  frame.onpointermove = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    show(Math.round(Math.min(Math.max((clientX - left) / width, 0), 1) * last), last);
  };
  frame.onpointerleave = () => show();
}
