// How a rank shows that it has the token, without sending anything that would be of use in another job.
import { createHmac, randomBytes } from 'node:crypto';

const CHALLENGE_BYTES = 32;

export function answerTo(challenge: Uint8Array, token: string, rank: number): Buffer {
  return createHmac('sha256', token).update(challenge).update(`rank ${rank}`).digest();
}

/** For rank 0: a fresh challenge, and the answers that admit the ranks, in their order. */
export function newAdmission(token: string, worldSize: number): { challenge: Buffer; answers: Buffer } {
  const challenge = randomBytes(CHALLENGE_BYTES);
  const answers = Array.from({ length: worldSize }, (_, rank) => answerTo(challenge, token, rank));
  return { challenge, answers: Buffer.concat(answers) };
}
