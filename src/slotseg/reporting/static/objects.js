// The elements that show one object: its outline and its crop.

/** Maps each outline and crop element to the {imageIndex, object} that it shows. */
const objectsByElement = new WeakMap();

function createOutline(imageIndex, object) {
  const outline = createSvgElement("path", { class: "object", d: object.path, fill: `#${object.color}`, "data-id": object.id });
  objectsByElement.set(outline, { imageIndex, object });
  return outline;
}

function createCrop(imageIndex, object) {
  const button = cloneTemplate("crop-template");
  const image = button.querySelector("img");
  image.src = object.crop;
  image.style.borderColor = `#${object.color}`;
  button.querySelector(".score").textContent = `#${object.id} · ${formatPercentage(object.percentage)}`;
  objectsByElement.set(button, { imageIndex, object });
  return button;
}

/** Returns the {imageIndex, object} that `element` is part of, or undefined. */
function findObject(element) {
  return objectsByElement.get(element.closest(".object"));
}

/** Updates the objects under `root` from `review`, and hides those for which `isVisible` is false. */
function updateObjects(root, review, isVisible) {
  for (const element of queryAll(".object", root)) {
    const { object } = objectsByElement.get(element);
    element.classList.toggle("excluded", !isVisible(object));
    element.classList.toggle("rejected", review.isRejected(object));
    if (element.tagName === "BUTTON") {
      element.querySelector(".name").textContent = review.getClassName(object.class_key);
      if (!review.backend.canEditMasks) element.setAttribute("aria-pressed", review.isRejected(object));
    }
  }
}
