export { type AnchorMatches, matchAnchors, type MatchAnchorsOptions } from './match-anchors.js';
export { nms, type NmsOptions } from './nms.js';
