// A small GPT: pre-norm blocks of causal self-attention, with the output layer tied to the token embedding.
import * as ws from 'warpstep';
import * as nn from 'warpstep/nn';

export interface Config extends nn.Placement {
  vocabulary: number;
  /** The longest sequence. */
  context: number;
  width: number;
  heads: number;
  layers: number;
  dropout: number;
}

const EMBEDDING_STD = 0.02;

class Attention extends nn.Module {
  qkv: nn.Linear;
  proj: nn.Linear;
  dropout: nn.Dropout;
  readonly #heads: number;

  constructor({ width, heads, dropout, dtype, device }: Config) {
    super();
    this.qkv = new nn.Linear(width, 3 * width, { dtype, device });
    this.proj = new nn.Linear(width, width, { dtype, device });
    this.dropout = new nn.Dropout(dropout, { device });
    this.#heads = heads;
  }

  /** x is [batch, time, width], and `mask` [time, time] is added to the scores. */
  forward(x: ws.Tensor, mask: ws.Tensor): ws.Tensor {
    const [batch, time, width] = x.shape;
    const heads = this.#heads;
    const packed = this.qkv
      .forward(x)
      .reshape([batch, time, 3 * heads, -1])
      .transpose(1, 2);
    const [q, k, v] = [0, 1, 2].map((i) => packed.slice(1, i * heads, (i + 1) * heads));
    const scores = ws.mul(ws.matmul(q, k.transpose()), Math.sqrt(heads / width));
    const weights = this.dropout.forward(ws.softmax(ws.add(scores, mask)));
    return this.proj.forward(ws.matmul(weights, v).transpose(1, 2).to().reshape(x.shape));
  }
}

class Block extends nn.Module {
  norm1: nn.LayerNorm;
  attention: Attention;
  norm2: nn.LayerNorm;
  mlp: nn.Sequential;

  constructor(config: Config) {
    super();
    const { width, dropout, dtype, device } = config;
    this.norm1 = new nn.LayerNorm(width, { dtype, device });
    this.attention = new Attention(config);
    this.norm2 = new nn.LayerNorm(width, { dtype, device });
    this.mlp = new nn.Sequential(
      new nn.Linear(width, 4 * width, { dtype, device }),
      new nn.GELU(),
      new nn.Linear(4 * width, width, { dtype, device }),
      new nn.Dropout(dropout, { device }),
    );
  }

  forward(x: ws.Tensor, mask: ws.Tensor): ws.Tensor {
    return ws.scope(() => {
      const attended = ws.add(x, this.attention.forward(this.norm1.forward(x), mask));
      return ws.add(attended, this.mlp.forward(this.norm2.forward(attended)));
    });
  }
}

export class Transformer extends nn.Module {
  /** A buffer: 0 where a position may look at another, and -Infinity at later ones. */
  mask: ws.Tensor;
  tokens: nn.Embedding;
  positions: nn.Embedding;
  dropout: nn.Dropout;
  blocks: Block[];
  norm: nn.LayerNorm;
  head: nn.Linear;

  constructor(config: Config) {
    super();
    const { vocabulary, context, width, layers, dropout, dtype, device } = config;
    const causal = Float32Array.from({ length: context ** 2 }, (_, i) => (i % context > i / context ? -Infinity : 0));
    this.mask = ws.tensor(causal, { shape: [context, context], dtype, device });
    this.tokens = new nn.Embedding(vocabulary, width, { dtype, device });
    this.positions = new nn.Embedding(context, width, { dtype, device });
    this.dropout = new nn.Dropout(dropout, { device });
    this.blocks = Array.from({ length: layers }, () => new Block(config));
    this.norm = new nn.LayerNorm(width, { dtype, device });
    this.head = new nn.Linear(width, vocabulary, { bias: false, dtype, device });
    for (const unused of [this.head.weight.value, this.head.weight.grad]) unused.dispose();
    this.head.weight = this.tokens.weight;
    for (const { weight } of [this.tokens, this.positions]) ws.mul(weight.value, EMBEDDING_STD, { out: weight.value });
  }

  /** Integer tokens [batch, time] give the logits of each one's successor, [batch, time, vocabulary]. */
  forward(tokens: ws.Tensor): ws.Tensor {
    return ws.scope(() => {
      const [, time] = tokens.shape;
      const mask = this.mask.slice(0, 0, time).slice(1, 0, time);
      const embedded = ws.add(this.tokens.forward(tokens), this.positions.weight.value.slice(0, 0, time));
      const hidden = this.blocks.reduce((x, block) => block.forward(x, mask), this.dropout.forward(embedded));
      return this.head.forward(this.norm.forward(hidden));
    });
  }
}
