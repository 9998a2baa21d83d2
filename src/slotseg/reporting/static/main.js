// Starts the page with the backend that its data names.

function reportFailure(error) {
  showMessage(error.message, { isError: true });
  if (!(error instanceof RequestError)) console.error(error);
}

function handlePageClick(event, review, viewer) {
  const target = findObject(event.target);
  const card = event.target.closest(".image-card");
  if (target && review.backend.canReview && !review.backend.canEditMasks) review.toggleRejection(target.object);
  else if (target) viewer.openImage(target.imageIndex, [target.object.id]);
  else if (card && event.target.closest(".open, svg")) viewer.openImage(Number(card.dataset.index));
}

function handlePageKey(event, gallery, viewer) {
  if (event.key === "Enter" && event.target.id === "search") return gallery.focusImage(gallery.matchingIndices[0]);
  const clickIfVisible = id => getElement(id).checkVisibility() && getElement(id).click();
  const commands = {
    j: () => gallery.moveFocus(1),
    k: () => gallery.moveFocus(-1),
    h: () => getElement("gallery").classList.toggle("invisible"),
    s: () => clickIfVisible("save"),
    z: () => clickIfVisible("undo"),
    Enter: () => event.target.matches(".image-card") && viewer.openImage(Number(event.target.dataset.index)),
  };
  commands[getShortcut(event)]?.();
}

function startPage() {
  const pageData = JSON.parse(getElement("page-data").textContent);
  const backend = pageData ? new OfflineBackend(pageData) : new ServerBackend();
  const review = new Review(backend);
  document.body.classList.add(backend.canEditMasks ? "served" : "offline");
  review.addEventListener("change", () => {
    document.body.classList.toggle("reviewable", backend.canReview);
    document.body.classList.toggle("promptable", Boolean(review.catalog.can_prompt));
  });
  new Toolbar(review);
  const gallery = new Gallery(review);
  new ClassPanel(review);
  const viewer = new Viewer(review, gallery);
  new Editor(review, viewer);
  getElement("review").addEventListener("click", event => handlePageClick(event, review, viewer));
  document.addEventListener("keydown", event => handlePageKey(event, gallery, viewer));
  addEventListener("unhandledrejection", event => {
    event.preventDefault();
    reportFailure(event.reason);
  });
  review.reload();
}

startPage();
