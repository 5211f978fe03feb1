"use strict";

/** The inverse of `pack` in page.py. */
function unpack(element) {
  const bytes = Uint8Array.from(atob(element.dataset.packed), (char) => char.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** Wide enough for plotly's own legend, which a file needs. */
async function save(plot) {
  const figure = await unpack(plot);
  const height = Math.max(figure.layout.height, 320);
  await Plotly.downloadImage(figure, { format: "svg", filename: plot.ariaLabel, width: 860, height });
}

async function draw(plot) {
  const { data, layout } = await unpack(plot);
  // A drag that zooms would trap a finger that means to scroll.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  const saving = { name: "Download as SVG", icon: Plotly.Icons.camera, click: save };
  await Plotly.newPlot(plot, data, { ...layout, showlegend: false }, {
    responsive: true,
    displaylogo: false,
    // Named one by one, since plotly's own set may offer to upload the figure.
    modeBarButtons: [[saving, "resetScale2d"]],
  });
  plot.classList.add("drawn");
}

// A figure is drawn when it comes near the screen, so a page of many runs opens at once.
const nearby = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) {
      if (!isIntersecting) continue;
      nearby.unobserve(target);
      draw(target);
    }
  },
  { rootMargin: "600px" },
);
for (const plot of document.querySelectorAll(".plot")) nearby.observe(plot);

for (const button of document.querySelectorAll("button[data-file]")) {
  button.addEventListener("click", async () => {
    const href = URL.createObjectURL(new Blob([await unpack(button)], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: button.dataset.file }).click();
    URL.revokeObjectURL(href);
  });
}
