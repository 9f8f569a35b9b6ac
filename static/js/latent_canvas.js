// Draws episodes' paths through the latent plane, and finds the step under the pointer.
import { resolveColour } from "./page.js";

const MARGIN = 20; // pixels
const PICK_RADIUS = 24; // pixels

export class LatentCanvas {
  constructor(canvas) {
    this.canvas = canvas;
  }

  /** view: {episodes, training?, colourOf(episode, place), chosen?: {episode, place}}. */
  draw({ episodes, training, colourOf, chosen }) {
    const { canvas } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    this.episodes = episodes;
    this.toX = scale(episodes.flatMap((episode) => episode.x), MARGIN, width - MARGIN);
    this.toY = scale(episodes.flatMap((episode) => episode.y), height - MARGIN, MARGIN);
    const colours = new Map();
    const resolved = (colour) => colours.get(colour) ?? colours.set(colour, resolveColour(colour)).get(colour);

    if (training) {
      Object.assign(context, { fillStyle: resolved("var(--muted)"), globalAlpha: 0.22 });
      training.x.forEach((x, place) => context.fillRect(this.toX(x) - 1, this.toY(training.y[place]) - 1, 2, 2));
    }
    // Failures go on top: they are rarer, and what one is looking for.
    const ordered = episodes.toSorted((a, b) => (a.outcome !== "success") - (b.outcome !== "success"));
    for (const episode of ordered) this.#path(context, episode, (place) => resolved(colourOf(episode, place)), chosen ? 0.35 : 0.8, 1);
    if (chosen && episodes.includes(chosen.episode)) {
      const { episode, place } = chosen;
      this.#path(context, episode, (each) => resolved(colourOf(episode, each)), 1, 2);
      Object.assign(context, { strokeStyle: resolved("var(--text)"), lineWidth: 2, globalAlpha: 1 });
      context.beginPath();
      context.arc(this.toX(episode.x[place]), this.toY(episode.y[place]), 8, 0, 2 * Math.PI);
      context.stroke();
    }
  }

  /** The {episode, place} nearest to a position on the canvas, if any is near. */
  nearest(x, y) {
    let [found, smallest] = [null, PICK_RADIUS ** 2];
    for (const episode of this.episodes) {
      for (let place = 0; place < episode.x.length; place++) {
        const distance = (this.toX(episode.x[place]) - x) ** 2 + (this.toY(episode.y[place]) - y) ** 2;
        if (distance < smallest) [found, smallest] = [{ episode, place }, distance];
      }
    }
    return found;
  }

  // Steps of a success are dots and all others crosses, so outcome is not told by colour alone.
  #path(context, episode, colourAt, opacity, weight) {
    const points = episode.x.map((x, place) => [this.toX(x), this.toY(episode.y[place])]);
    Object.assign(context, { strokeStyle: colourAt(points.length >> 1), globalAlpha: opacity * 0.3 * weight, lineWidth: weight });
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    context.stroke();
    Object.assign(context, { globalAlpha: opacity, lineWidth: 1.3 });
    const radius = 1.4 + 0.7 * weight;
    let current = null;
    const flush = () => current && (episode.outcome === "success" ? context.fill() : context.stroke());
    points.forEach(([x, y], place) => {
      if (colourAt(place) !== current) {
        flush();
        context.fillStyle = context.strokeStyle = current = colourAt(place);
        context.beginPath();
      }
      if (episode.outcome === "success") {
        context.moveTo(x + radius, y);
        context.arc(x, y, radius, 0, 2 * Math.PI);
      } else {
        for (const side of [-radius, radius]) {
          context.moveTo(x - radius, y - side);
          context.lineTo(x + radius, y + side);
        }
      }
    });
    flush();
  }
}

function scale(values, from, to) {
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const span = values.reduce((a, b) => Math.max(a, b), -Infinity) - low;
  return (value) => from + (span > 0 ? (value - low) / span : 0.5) * (to - from);
}
