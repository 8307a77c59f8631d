/** Far beyond what any step needs: it only keeps a hang from lasting. Sanitizers slow everything many times over. */
export const PATIENCE_MS = process.env.WARPSTEP_SANITIZE ? 900_000 : 160_000;
