// The one rounding rule, as in jobs/results/rounding.py: a half goes away from zero.

const formats = new Map(); // by digits, since making one is slow and a plot's readouts change with every frame

export function fixed(value, digits) {
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits, useGrouping: false, signDisplay: "negative" };
  if (!formats.has(digits)) formats.set(digits, new Intl.NumberFormat("en", options));
  return formats.get(digits).format(value.toPrecision(12)); // without the noise of binary fractions
}

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
export const significant = (value) => THREE_DIGITS.format(value.toPrecision(12));

const [FOUR_DIGITS, WHOLE] = [{ maximumSignificantDigits: 4 }, { maximumFractionDigits: 0 }].map((options) => new Intl.NumberFormat("en", options));

/** Four significant digits, but a whole number from a thousand up to a billion. */
export function anySize(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-4)) return Number(value.toPrecision(4)).toExponential();
  return (size >= 999.95 ? WHOLE : FOUR_DIGITS).format(value.toPrecision(12));
}

/** Never rounds up to 100% or down to 0%. */
export function percent(share) {
  return `${fixed(share > 0 && share < 1 ? Math.min(Math.max(100 * share, 1), 99) : 100 * share, 0)}%`;
}

/** Interpolates between sorted values, so the median of an even count is the mean of the middle two. */
export function quantile(sorted, share) {
  const place = share * (sorted.length - 1);
  const [below, above] = [sorted[Math.floor(place)], sorted[Math.ceil(place)]];
  return below + (above - below) * (place % 1);
}
