const matrix = document.getElementById("matrix");
if (matrix) {
  const filter = document.getElementById("filter");
  const telling = document.getElementById("telling");
  matrix.addEventListener("input", () => {
    for (const row of matrix.querySelectorAll("tbody tr")) {
      const named = row.cells[0].textContent.toLowerCase().includes(filter.value.trim().toLowerCase());
      row.hidden = !named || (telling.checked && !row.querySelector(".regressed, .pre-existing, .fixed"));
    }
  });
  matrix.addEventListener("click", (event) => {
    if (event.target.matches("td button")) document.getElementById("chosen").textContent = event.target.title;
  });
}
