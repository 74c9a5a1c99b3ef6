for (const slider of document.querySelectorAll(".ek-slider[hidden]")) {
  const stops = JSON.parse(slider.dataset.stops);
  const input = slider.querySelector("input");
  const show = () => {
    const [traffic, choice, detail, status] = stops[input.value];
    slider.className = `ek-slider ek-is-${status}`;
    slider.querySelector(".ek-traffic").textContent = traffic;
    slider.querySelector("output strong").textContent = choice;
    slider.querySelector("output span").textContent = detail;
    input.setAttribute("aria-valuetext", traffic);
  };
  input.addEventListener("input", show);
  show();
  slider.hidden = false;
}
